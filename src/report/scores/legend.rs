//! What the scores mean, in words.

use crate::attribution::roughness::Roughness;
use crate::extract::Settings;

pub(super) const SIGN: &str = r#"<span class="helpful score">Positive is helpful</span>: training on the example lowers the query’s loss. <span class="harmful score">Negative is harmful</span>: it raises that loss."#;

pub(super) const VERDICTS: &str = r#"Under each example are its score, its label, and the model’s prediction with its probability: ✓ if that is the label, or else → <span class="wrong">another class</span>."#;

pub(super) const PREDICTIONS: &str = r#"Percentages are the model’s probabilities. A prediction that is not the label is <span class="wrong">marked</span>."#;

pub(super) const SHARES_OF_LOSSES: &str = r#"An example’s tokens are shaded <span class="up3">helpful</span> or <span class="down3">harmful</span>, and its strongest is darkest. A token’s share comes from the loss of predicting it, and the shares add up to the score."#;

pub(super) const SHARES_OF_POSITIONS: &str = r#"An example’s tokens are shaded <span class="up3">helpful</span> or <span class="down3">harmful</span>, and its strongest is darkest. A token’s share comes from the weights applied at its position. The head and the biases give a share to the text as a whole. Together they add up to the score."#;

pub(super) const NO_SHARES: &str = "These scores are not split into tokens’ shares. That is done for a Hugging Face model, by the methods ekfac, dot and cosine, or by replay where each token has a loss, for the first few queries or for <code>pergrad score --explain N</code> of them.";

pub(super) const TOKENS: &str = r#"Hover over a token for its value. The three largest are listed under the text. <span class="prompt">Grey text</span> does not count, and a long text or chat shows the part with the largest values."#;

pub(super) const SUSPECTS: &str = "A score is the example’s loss, divided by its tokens or positions if the loss sums over those.";

pub(super) const SUSPECT_TEXTS: &str = "A score is the example’s loss per token.";

pub(super) const SUSPECT_LABELS: &str = "A score is the example’s loss.";

pub(super) const NEIGHBOURS: &str = "A classifier’s loss below 1 is raised where the example’s gradient opposes those of the examples most like it, and lowered where it agrees.";

pub(super) const NOTHING_COUNTED: &str = "An example with nothing to count has −1.";

/// `whose` is such as "A query’s".
pub(super) fn token_losses(whose: &str) -> String {
    format!(
        r#"{whose} tokens are shaded by their loss, from <span class="loss1">expected</span> to <span class="loss6">surprising</span>."#
    )
}

/// The page's title, and that of a ranking's section.
pub(super) fn titles(settings: &Settings, has_queries: bool) -> (&'static str, &'static str) {
    match settings.get("scores") {
        _ if has_queries => ("Helpful and harmful examples", ""),
        Some("suspects") => ("Suspect examples", "Most suspect"),
        Some("self") => ("Self-influence", "Highest self-influence"),
        _ => ("Scores of training examples", "Highest scores"),
    }
}

/// What a high score says in a table with no queries.
pub(super) fn ranking(settings: &Settings) -> &'static str {
    match settings.get("scores") {
        Some("suspects") => {
            "The higher its score, the more an example looks wrong: mislabelled, damaged or out of \
             place. It is a reason to look, and no proof."
        }
        Some("self") => {
            "Each example is scored against itself. A high score marks one that the others do not \
             explain, be it wrong, rare or long."
        }
        _ => "The higher its score, the more an example stands out: it may be wrong or rare.",
    }
}

/// How the scores were made, and what their size says.
pub(super) fn method(settings: &Settings) -> Option<String> {
    let is_own = settings.get("scores") == Some("self");
    let mut words = match settings.get("method")? {
        "ekfac" => {
            "Scores are influence functions with EK-FAC: products of gradients, which discount \
             the directions that most examples share. Trust their order more than their size."
        }
        "preconditioned" => {
            "Scores are influence functions of projected gradients, which discount the directions \
             that most examples share. Trust their order more than their size."
        }
        "replay" => {
            "Scores come from replaying the training run: each is minus the derivative of the \
             query’s final loss by the example’s weight in training."
        }
        "dot" if is_own => "A score is the squared norm of the example’s gradient.",
        "dot" => "A score is the dot product of the example’s gradient with the query’s.",
        "cosine" => {
            "A score is the cosine between the example’s gradient and the query’s, from −1 to 1."
        }
        _ => return None,
    }
    .to_owned();
    if settings.get("rescored").is_some() {
        words +=
            " The candidates came from a saved projection, and were scored again from the data.";
    } else if settings.get("what").is_some() {
        words += " They were estimated from a saved projection.";
    }
    Some(words)
}

/// What the test of a replayed run found.
pub(super) fn roughness(roughness: Roughness) -> String {
    let class = if roughness.is_usable() { "" } else { "wrong" };
    format!(r#"By a test, <span class="{class}">{roughness}</span>."#)
}
