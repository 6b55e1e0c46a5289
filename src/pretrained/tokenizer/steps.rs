//! Brings a tokenizer's steps into line with its settings.
//!
//! transformers builds a tokenizer of a known class anew from its settings, so they overrule
//! `tokenizer.json`. For any other class, its versions differ, and a contradiction is refused.

use tokenizers::normalizers::{self, BertNormalizer};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::{ModelWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer as Pipeline};

use super::class::Class;
use super::settings::{Settings, splitting_steps};
use crate::error::{Error, Result, error};

/// What SentencePiece writes for a space.
const SPACE_MARK: char = '▁';

pub(super) fn adjust(pipeline: &mut Pipeline, settings: &Settings) -> Result<()> {
    pipeline.with_padding(None).with_truncation(None).map_err(cannot_build)?;
    if settings.exist() {
        set_case(pipeline, settings)?;
        if settings.class == Class::Llama {
            set_space_mark(pipeline, settings)?;
        } else {
            set_prefix_space(pipeline, settings)?;
        }
    }
    set_model(pipeline, settings);
    add_tokens(pipeline, settings)?;
    pipeline.set_encode_special_tokens(settings.config.is_on("split_special_tokens"));
    Ok(())
}

fn set_case(pipeline: &mut Pipeline, settings: &Settings) -> Result<()> {
    let lowercase = settings.config.flag("do_lower_case")?;
    let strip_accents = settings.config.flag("strip_accents")?;
    let chinese = settings.config.flag("tokenize_chinese_chars")?;
    if settings.class.is_bert() {
        let chinese = chinese.unwrap_or(true);
        let lowercase = lowercase.unwrap_or(true);
        let normalizer = BertNormalizer::new(true, chinese, strip_accents, lowercase);
        pipeline.with_normalizer(Some(normalizer)).map_err(cannot_build)?;
    } else if let Some(NormalizerWrapper::BertNormalizer(saved)) = pipeline.get_normalizer() {
        let choices = [
            ("do_lower_case", lowercase, saved.lowercase),
            ("strip_accents", strip_accents, saved.strip_accents.unwrap_or(saved.lowercase)),
            ("tokenize_chinese_chars", chinese, saved.handle_chinese_chars),
        ];
        for (key, set, saved) in choices {
            if set == Some(!saved) {
                return Err(settings.contradiction(key, "says otherwise"));
            }
        }
    }
    Ok(())
}

fn set_prefix_space(pipeline: &mut Pipeline, settings: &Settings) -> Result<()> {
    let key = "add_prefix_space";
    let set = settings.config.flag(key)?;
    let Some(saved) = saved_prefix_space(pipeline) else { return Ok(()) };
    let mut steps = splitting_steps(pipeline).to_vec();
    // A step before it would have the space put before every piece, which only Qwen2's class does.
    let is_settable =
        settings.class == Class::Qwen2 || settings.class.is_byte_level() && steps.len() == 1;
    if is_settable {
        for step in &mut steps {
            if let PreTokenizerWrapper::ByteLevel(bytes) = step {
                bytes.add_prefix_space = set.unwrap_or(false);
            }
        }
        pipeline.with_pre_tokenizer(Some(Sequence::new(steps)));
    } else if set == Some(!saved) {
        let file = if saved { "puts a space before a text" } else { "puts no space before a text" };
        return Err(settings.contradiction(key, file));
    }
    Ok(())
}

/// `None` if no step could put a space before a text.
fn saved_prefix_space(pipeline: &Pipeline) -> Option<bool> {
    if normalizing_steps(pipeline).iter().any(is_prepend) {
        return Some(true);
    }
    splitting_steps(pipeline).iter().find_map(|step| match step {
        PreTokenizerWrapper::ByteLevel(bytes) => Some(bytes.add_prefix_space),
        PreTokenizerWrapper::Metaspace(marks) => Some(marks.prepend_scheme != PrependScheme::Never),
        _ => None,
    })
}

/// Llama marks the start of a text as a space and, if `legacy`, what follows each special token too.
fn set_space_mark(pipeline: &mut Pipeline, settings: &Settings) -> Result<()> {
    let scheme = if settings.config.flag("add_prefix_space")? == Some(false) {
        PrependScheme::Never
    } else if settings.config.is_on("legacy") {
        PrependScheme::Always
    } else {
        PrependScheme::First
    };
    // Older files do this in their normalizer.
    let mut normalizing = normalizing_steps(pipeline).to_vec();
    normalizing.retain(|step| !is_prepend(step));
    let normalizer = normalizers::Sequence::new(normalizing);
    pipeline.with_normalizer(Some(normalizer)).map_err(cannot_build)?;

    let mut splitting = splitting_steps(pipeline).to_vec();
    splitting.retain(|step| !matches!(step, PreTokenizerWrapper::Metaspace(_)));
    splitting.insert(0, Metaspace::new(SPACE_MARK, scheme, false).into());
    pipeline.with_pre_tokenizer(Some(Sequence::new(splitting)));
    Ok(())
}

fn normalizing_steps(pipeline: &Pipeline) -> &[NormalizerWrapper] {
    match pipeline.get_normalizer() {
        Some(NormalizerWrapper::Sequence(steps)) => steps.as_ref(),
        Some(step) => std::slice::from_ref(step),
        None => &[],
    }
}

fn is_prepend(step: &NormalizerWrapper) -> bool {
    matches!(step, NormalizerWrapper::Prepend(_))
}

fn set_model(pipeline: &mut Pipeline, settings: &Settings) {
    match pipeline.get_model() {
        // Dropout is for training, and would give a text other tokens each time.
        ModelWrapper::BPE(pairs) if pairs.dropout.is_some() => {
            let mut pairs = pairs.clone();
            pairs.dropout = None;
            pipeline.with_model(pairs);
        }
        ModelWrapper::WordPiece(pieces) if settings.class.is_bert() && settings.exist() => {
            if let Some(unknown) = settings.special("unk_token") {
                let mut pieces = pieces.clone();
                pieces.unk_token = unknown.content;
                pipeline.with_model(pieces);
            }
        }
        _ => {}
    }
}

/// Adds the tokens that are never split.
fn add_tokens(pipeline: &mut Pipeline, settings: &Settings) -> Result<()> {
    let numbered = settings.numbered_tokens(pipeline)?;
    pipeline.add_tokens(numbered.values().cloned()).map_err(cannot_build)?;
    for (id, token) in numbered {
        let content = token.content;
        if pipeline.token_to_id(&content).map(i64::from) != Some(id) {
            let path = settings.config.path().display();
            return Err(error!(Format, "the added token `{content}` cannot have the id {id}")
                .detail(format_args!("the vocabulary disagrees with {path} or added_tokens.json"))
                .help("save the tokenizer again, with `save_pretrained`"));
        }
    }

    let named = settings.named_tokens().into_iter().map(|(_, token)| token);
    let mut special: Vec<_> = named.chain(settings.listed_tokens()).collect();
    let known = pipeline.get_added_vocabulary().get_vocab();
    special.retain(|token| !known.contains_key(&token.content));
    pipeline.add_special_tokens(special).map_err(cannot_build)?;
    Ok(())
}

fn cannot_build(cause: tokenizers::Error) -> Error {
    error!(Format, "cannot apply the tokenizer's settings: {cause}")
}
