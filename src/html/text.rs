//! Users' text and numbers, as the page writes them.

/// Text that stays text, in an element or in a quoted attribute.
pub(crate) fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for letter in text.replace("\r\n", "\n").chars() {
        match letter {
            '&' => escaped.push_str("&amp;"),
            '<' => escaped.push_str("&lt;"),
            '>' => escaped.push_str("&gt;"),
            '"' => escaped.push_str("&quot;"),
            '\'' => escaped.push_str("&#39;"),
            '\n' | '\t' => escaped.push(letter),
            // A stray control character may be just why an example stands out, so it is shown.
            '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                escaped.extend(letter.escape_unicode())
            }
            _ if letter.is_control() => escaped.extend(letter.escape_default()),
            _ => escaped.push(letter),
        }
    }
    escaped
}

/// The first `letters` of a text, escaped, with a mark if there are more.
pub(crate) fn excerpt(text: &str, letters: usize) -> String {
    match text.char_indices().nth(letters) {
        Some((end, _)) => escape(&text[..end]) + "…",
        None => escape(text),
    }
}

/// As [`excerpt`], for the last `letters`.
pub(crate) fn tail(text: &str, letters: usize) -> String {
    match text.char_indices().nth_back(letters - 1) {
        Some((start @ 1.., _)) => format!("…{}", escape(&text[start..])),
        _ => escape(text),
    }
}

/// Escaped text that breaks between the parts of a path or of a dotted name, rather than anywhere.
pub(crate) fn breakable(escaped: &str) -> String {
    escaped.replace('/', "/<wbr>").replace('.', "<wbr>.")
}

/// Three significant digits, or all those before the point.
pub(crate) fn number(value: f64) -> String {
    let text = match value.abs() {
        0.0 => return "0".to_owned(),
        size if !size.is_finite() => value.to_string(),
        size @ 1e-3..1e5 => {
            let decimals = (2.0 - significant(size, 3).log10().floor()).max(0.0);
            format!("{value:.*}", decimals as usize)
        }
        _ => format!("{value:.2e}"),
    };
    text.replace('-', "−")
}

/// As [`number`], with a plus before a positive one.
pub(crate) fn signed(value: f64) -> String {
    format!("{}{}", if value > 0.0 { "+" } else { "" }, number(value))
}

/// A round number in as few letters as it takes.
pub(crate) fn short(value: f64) -> String {
    let value = significant(value, 7);
    let text = match value.abs() {
        0.0 => "0".to_owned(),
        1e-3..1e5 => value.to_string(),
        _ => format!("{value:e}"),
    };
    text.replace('-', "−")
}

/// A value from a dataset: in full if it is whole.
pub(crate) fn datum(value: f64) -> String {
    match value.fract() == 0.0 && value.abs() < 1e15 {
        true => value.to_string().replace('-', "−"),
        false => short(significant(value, 4)),
    }
}

pub(crate) fn significant(value: f64, digits: usize) -> f64 {
    format!("{value:.*e}", digits - 1).parse().unwrap_or(value)
}

/// Never 0% or 100% unless it is exactly that.
pub(crate) fn percent(share: f64) -> String {
    match 100.0 * share {
        percent @ (0.0 | 100.0) => format!("{percent}%"),
        ..0.1 => "&lt;0.1%".to_owned(),
        99.9.. => "&gt;99.9%".to_owned(),
        percent => format!("{percent:.1}%"),
    }
}

/// With commas between the thousands.
pub(crate) fn count(value: usize) -> String {
    match value {
        ..1000 => value.to_string(),
        _ => format!("{},{:03}", count(value / 1000), value % 1000),
    }
}

/// Such as "1 token" or "1,200 tokens".
pub(crate) fn counted(how_many: usize, noun: &str) -> String {
    format!("{} {noun}{}", count(how_many), if how_many == 1 { "" } else { "s" })
}

pub(crate) fn examples(how_many: usize) -> String {
    counted(how_many, "example")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_short_and_never_misleading() {
        let values = [0.0, 9.996, -0.012345, 12345.6, 2.5e-7, f64::NAN];
        assert_eq!(values.map(number), ["0", "10.0", "−0.0123", "12346", "2.50e−7", "NaN"]);
        assert_eq!([0.1 + 0.2, 1e-5, 2e6, 250.0].map(short), ["0.3", "1e−5", "2e6", "250"]);
        assert_eq!([50256.0, 123456.0, 0.123456].map(datum), ["50256", "123456", "0.1235"]);
        let shares = [0.0, 1e-6, 0.25, 0.99999, 1.0];
        assert_eq!(shares.map(percent), ["0%", "&lt;0.1%", "25.0%", "&gt;99.9%", "100%"]);
        assert_eq!([1, 1_000_020].map(examples), ["1 example", "1,000,020 examples"]);
    }
}
