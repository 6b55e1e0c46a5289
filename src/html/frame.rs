//! What every page has: its head and its style, a header, sections and a footer.

use std::path::Path;

use super::text::excerpt;
use crate::extract::{MODEL_CLASSES, Settings};

const STYLE: &str = include_str!("style.css");
/// Even if escaping failed, the browser would run nothing and fetch nothing.
const POLICY: &str = "default-src 'none'; img-src data:; style-src 'unsafe-inline'";

/// A whole page. Its title and its body are escaped already.
pub(crate) fn document(title: &str, body: &str) -> String {
    format!(
        r#"<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
{STYLE}</style>
</head>
<body>
<main>
{body}
</main>
</body>
</html>
"#
    )
}

/// The title and each fact are HTML.
pub(crate) fn header(title: &str, facts: impl IntoIterator<Item = String>) -> String {
    let facts: String = facts.into_iter().map(|fact| format!("<span>{fact}</span> ")).collect();
    format!(r#"<header><h1>{title}</h1><p class="facts">{facts}</p></header>"#)
}

/// Large numbers, each with what it is.
pub(crate) fn figures(figures: &[(String, String)]) -> String {
    let figure = |(value, name): &(String, String)| format!("<li><b>{value}</b> {name}</li>");
    format!(r#"<ul class="figures">{}</ul>"#, figures.iter().map(figure).collect::<String>())
}

/// Every argument is HTML.
pub(crate) fn section(class: &str, title: &str, note: &str, body: &str) -> String {
    format!(
        r#"<section class="{class}"><h2>{title}</h2><p class="note">{note}</p>{body}</section>"#
    )
}

/// Says how the file `source` was made.
pub(crate) fn footer(settings: &Settings, source: &Path) -> String {
    let settings = settings.without(&[MODEL_CLASSES]);
    let row =
        |(key, value)| format!("<dt>{}</dt><dd>{}</dd>", excerpt(key, 80), excerpt(value, 400));
    let mut rows: String = settings.pairs().into_iter().map(row).collect();
    if !rows.is_empty() {
        rows = format!("<details><summary>Settings</summary><dl>{rows}</dl></details>");
    }
    let version = env!("CARGO_PKG_VERSION");
    let source = file_name(&source.to_string_lossy());
    format!("<footer>{rows}<p>Made by pergrad {version} from {source}.</p></footer>")
}

pub(crate) fn file_name(path: &str) -> String {
    let name = Path::new(path).file_name().and_then(|name| name.to_str());
    excerpt(name.unwrap_or(path), 80)
}
