//! `pergrad generate`.

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use pergrad::StoreOptions;
use pergrad::pretrained::{Checkpoint, Generator, Model};

use crate::devices;
use crate::failure::Result;

#[derive(clap::Args)]
pub struct Arguments {
    /// A language model or its adapter: a Hugging Face folder, or a name on the hub
    model: PathBuf,

    /// The text to continue
    prompt: String,

    /// Put the prompt in the model's chat template, as a user's turn
    #[arg(long)]
    chat: bool,

    /// Stop after this many tokens, if the model has not ended the text
    #[arg(long, value_name = "N", default_value = "128")]
    max_tokens: NonZeroUsize,

    /// 0 takes the likeliest token, and 1 draws from the model's probabilities
    #[arg(long, value_name = "T", default_value = "0", value_parser = temperature)]
    #[arg(allow_negative_numbers = true)]
    temperature: f64,

    /// Decides the draws
    #[arg(long, value_name = "S", default_value = "0")]
    seed: u64,

    #[command(flatten)]
    device: devices::Flags,
}

fn temperature(text: &str) -> std::result::Result<f64, &'static str> {
    match text.parse::<f64>() {
        Ok(temperature) if temperature >= 0.0 => Ok(temperature),
        _ => Err("expected a number of at least 0"),
    }
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result {
    let checkpoint = Checkpoint::open(&arguments.model)?;
    let tokenizer = checkpoint.tokenizer()?;
    let prompt = if arguments.chat {
        checkpoint.chat_prompt(&[("user", &arguments.prompt)])?
    } else {
        tokenizer.encode(&arguments.prompt)?
    };

    let mut store = arguments.device.open(StoreOptions::new().seed(arguments.seed))?;
    let model = Model::new(&mut store, &checkpoint)?;
    let positions = prompt.len().saturating_add(arguments.max_tokens.get());
    let mut generator = Generator::new(&mut store, &model, positions)?
        .with_temperature(arguments.temperature)
        .with_stop_tokens(checkpoint.stop_tokens()?);

    // A token's text depends on those before it, as with the space before a word.
    let mut tokens = prompt.clone();
    let mut shown = tokenizer.decode(&tokens)?;
    let mut text = shown.clone();
    for token in generator.generate(&mut store, &prompt) {
        tokens.push(token?);
        text = tokenizer.decode(&tokens)?;
        // The rest of a letter's bytes may be in the next token.
        if !text.ends_with(char::REPLACEMENT_CHARACTER) {
            show_more(&mut shown, &text, out)?;
        }
    }
    show_more(&mut shown, &text, out)?;
    Ok(writeln!(out)?)
}

/// Prints `text` from where it parts from what has been shown. That is mostly at the end, but Llama's
/// decoder turns a whole run of bytes into U+FFFD once one of them is not UTF-8.
fn show_more(shown: &mut String, text: &str, out: &mut impl Write) -> io::Result<()> {
    let same = text.chars().zip(shown.chars()).take_while(|(new, old)| new == old).count();
    write!(out, "{}", String::from_iter(text.chars().skip(same)))?;
    text.clone_into(shown);
    out.flush()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_that_the_decoder_revises_does_not_end_the_output() {
        let mut shown = "Soup".to_owned();
        let mut out = Vec::new();
        for text in ["Soup\n", "Soup\u{fffd}\u{fffd} is", "Soup\u{fffd}\u{fffd} is cold"] {
            show_more(&mut shown, text, &mut out).unwrap();
        }
        assert_eq!(String::from_utf8(out).unwrap(), "\n\u{fffd}\u{fffd} is cold");
    }
}
