//! Reads a tokenizer from `tokenizer.json`, or puts it together from the older vocabulary files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tokenizers::models::bpe::BPE;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::{BertNormalizer, NFC, NormalizerWrapper};
use tokenizers::pre_tokenizers::PreTokenizerWrapper;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::processors::template::TemplateProcessing;
use tokenizers::{AddedToken, SplitDelimiterBehavior, Tokenizer as Pipeline};

use super::Tokenizer;
use crate::error::{Error, Result, error};
use crate::pretrained::config::{Config, read_text};
use crate::pretrained::folder::Folder;

/// How Qwen2 splits text into words.
const QWEN2_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
);

/// The settings that name special tokens, with BERT's defaults and then GPT-2's.
const SPECIAL_TOKENS: [(&str, Option<&str>, Option<&str>); 7] = [
    ("bos_token", None, Some("<|endoftext|>")),
    ("eos_token", None, Some("<|endoftext|>")),
    ("unk_token", Some("[UNK]"), Some("<|endoftext|>")),
    ("sep_token", Some("[SEP]"), None),
    ("pad_token", Some("[PAD]"), None),
    ("cls_token", Some("[CLS]"), None),
    ("mask_token", Some("[MASK]"), None),
];

#[derive(Debug)]
pub(in crate::pretrained) struct TokenizerFiles {
    vocabulary: Vocabulary,
    /// `tokenizer_config.json`
    settings: Option<PathBuf>,
    /// `special_tokens_map.json` and `added_tokens.json`, which `tokenizer.json` makes needless.
    special_tokens: Option<PathBuf>,
    added_tokens: Option<PathBuf>,
}

#[derive(Debug)]
enum Vocabulary {
    Whole(PathBuf),
    WordPieces(PathBuf),
    BytePairs { tokens: PathBuf, merges: PathBuf },
}

impl TokenizerFiles {
    pub fn find(folder: &Folder) -> Result<Option<Self>> {
        // Settings come first, so that an interrupted download leaves no vocabulary without them.
        let settings = folder.find("tokenizer_config.json")?;
        if let Some(whole) = folder.find("tokenizer.json")? {
            let vocabulary = Vocabulary::Whole(whole);
            return Ok(Some(Self {
                vocabulary,
                settings,
                special_tokens: None,
                added_tokens: None,
            }));
        }
        let special_tokens = folder.find("special_tokens_map.json")?;
        let added_tokens = folder.find("added_tokens.json")?;
        let vocabulary = if let Some(pieces) = folder.find("vocab.txt")? {
            Vocabulary::WordPieces(pieces)
        } else if let Some(tokens) = folder.find("vocab.json")? {
            Vocabulary::BytePairs { tokens, merges: folder.require("merges.txt")? }
        } else {
            return Ok(None);
        };
        Ok(Some(Self { vocabulary, settings, special_tokens, added_tokens }))
    }

    pub fn missing(folder: &Folder) -> Error {
        folder.lacks("tokenizer: no tokenizer.json, vocab.txt or vocab.json").detail(
            "in Python, `AutoTokenizer.from_pretrained(name).save_pretrained(folder)` writes one",
        )
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        let (first, second) = match &self.vocabulary {
            Vocabulary::Whole(path) | Vocabulary::WordPieces(path) => (path, None),
            Vocabulary::BytePairs { tokens, merges } => (tokens, Some(merges)),
        };
        let others = [&self.settings, &self.special_tokens, &self.added_tokens].map(Option::as_ref);
        [Some(first), second].into_iter().chain(others).flatten().map(PathBuf::as_path)
    }
}

impl Tokenizer {
    pub(in crate::pretrained) fn read(files: &TokenizerFiles, model_type: &str) -> Result<Self> {
        let read =
            |path: &Option<PathBuf>| path.as_deref().map_or(Ok(Config::default()), Config::read);
        let reader = Reader {
            settings: read(&files.settings)?,
            special_tokens: read(&files.special_tokens)?,
            added_tokens: read(&files.added_tokens)?,
            is_bert: matches!(files.vocabulary, Vocabulary::WordPieces(_)),
        };
        let pipeline = match &files.vocabulary {
            Vocabulary::Whole(path) => reader.whole(&read_text(path)?),
            Vocabulary::WordPieces(path) => reader.word_pieces(path),
            Vocabulary::BytePairs { tokens, merges } => {
                reader.byte_pairs(tokens, merges, model_type)
            }
        };
        let mut pipeline = pipeline.map_err(|cause| {
            let path = files.paths().next().expect("there is a vocabulary").display();
            error!(Format, "cannot read the tokenizer in {path}: {cause}")
        })?;
        pipeline.set_encode_special_tokens(reader.settings.is_on("split_special_tokens"));
        Ok(Self { pipeline, cuts_start: reader.settings.text("truncation_side")? == Some("left") })
    }
}

struct Reader {
    settings: Config,
    special_tokens: Config,
    added_tokens: Config,
    is_bert: bool,
}

impl Reader {
    /// As in transformers, the settings overrule the file on case and on a space before the text.
    fn whole(&self, json: &str) -> tokenizers::Result<Pipeline> {
        let mut pipeline: Pipeline = json.parse()?;
        pipeline.with_padding(None).with_truncation(None)?;
        if let Some(&NormalizerWrapper::BertNormalizer(saved)) = pipeline.get_normalizer() {
            pipeline.with_normalizer(Some(self.bert_normalizer(saved)?))?;
        }
        if let Some(&PreTokenizerWrapper::ByteLevel(saved)) = pipeline.get_pre_tokenizer()
            && let Some(space) = self.settings.flag("add_prefix_space")?
        {
            pipeline.with_pre_tokenizer(Some(saved.add_prefix_space(space)));
        }
        Ok(pipeline)
    }

    fn word_pieces(&self, path: &Path) -> tokenizers::Result<Pipeline> {
        let class = self.settings.text("tokenizer_class")?.unwrap_or("BertTokenizer");
        if !class.trim_end_matches("Fast").ends_with("BertTokenizer") {
            return Err(self.settings.unsupported("tokenizer_class").into());
        }
        let pieces = WordPiece::from_file(&path.to_string_lossy());
        let unknown = self.special("unk_token").unwrap_or_default();
        let mut pipeline = Pipeline::new(pieces.unk_token(unknown.to_owned()).build()?);
        pipeline.with_normalizer(Some(self.bert_normalizer(BertNormalizer::default())?))?;
        pipeline.with_pre_tokenizer(Some(BertPreTokenizer));
        self.finish(pipeline, [Some("cls_token"), Some("sep_token")])
    }

    fn bert_normalizer(&self, saved: BertNormalizer) -> Result<BertNormalizer> {
        let flag = |key| self.settings.flag(key);
        Ok(BertNormalizer::new(
            saved.clean_text,
            flag("tokenize_chinese_chars")?.unwrap_or(saved.handle_chinese_chars),
            flag("strip_accents")?.or(saved.strip_accents),
            flag("do_lower_case")?.unwrap_or(saved.lowercase),
        ))
    }

    fn byte_pairs(
        &self,
        tokens: &Path,
        merges: &Path,
        model_type: &str,
    ) -> tokenizers::Result<Pipeline> {
        let pairs = BPE::from_file(&tokens.to_string_lossy(), &merges.to_string_lossy());
        let mut pipeline = Pipeline::new(pairs.build()?);
        let bytes = ByteLevel::default().add_prefix_space(self.settings.is_on("add_prefix_space"));
        let usual = if model_type == "qwen2" { "Qwen2Tokenizer" } else { "GPT2Tokenizer" };
        match self.settings.text("tokenizer_class")?.unwrap_or(usual).trim_end_matches("Fast") {
            "GPT2Tokenizer" => pipeline.with_pre_tokenizer(Some(bytes)),
            "Qwen2Tokenizer" => {
                let pattern = SplitPattern::Regex(QWEN2_WORDS.to_owned());
                let words = Split::new(pattern, SplitDelimiterBehavior::Isolated, false)?;
                let steps = Sequence::new(vec![words.into(), bytes.use_regex(false).into()]);
                pipeline.with_normalizer(Some(NFC))?.with_pre_tokenizer(Some(steps))
            }
            _ => return Err(self.settings.unsupported("tokenizer_class").into()),
        };
        let start = self.settings.is_on("add_bos_token").then_some("bos_token");
        self.finish(pipeline, [start, self.settings.is_on("add_eos_token").then_some("eos_token")])
    }

    /// Adds the tokens that are never split, and puts the two that `ends` name around every text.
    fn finish(
        &self,
        mut pipeline: Pipeline,
        ends: [Option<&str>; 2],
    ) -> tokenizers::Result<Pipeline> {
        for (id, token) in self.numbered_tokens()? {
            let content = token.content.clone();
            pipeline.add_tokens([token])?;
            if pipeline.token_to_id(&content).map(i64::from) != Some(id) {
                return Err(format!("the added token `{content}` cannot have the id {id}").into());
            }
        }
        let named = SPECIAL_TOKENS.iter().filter_map(|(key, ..)| self.special(key));
        let lists = [&self.settings, &self.special_tokens].into_iter().flat_map(|config| {
            ["additional_special_tokens", "extra_special_tokens"].map(|key| config.get(key))
        });
        let listed = lists.flatten().filter_map(Value::as_array).flatten().filter_map(content);
        for token in named.chain(listed) {
            if !pipeline.get_added_vocabulary().get_vocab().contains_key(token) {
                pipeline.add_special_tokens([AddedToken::from(token, true)])?;
            }
        }

        let (mut template, mut ids) = (vec![], vec![]);
        for key in [ends[0], Some("$A"), ends[1]].into_iter().flatten() {
            template.push(key);
            if key != "$A" {
                let id = self.special(key).and_then(|token| pipeline.token_to_id(token));
                ids.push((key, id.ok_or(format!("it has no `{key}`"))?));
            }
        }
        let template =
            TemplateProcessing::builder().try_single(template)?.special_tokens(ids).build()?;
        pipeline.with_post_processor(Some(template));
        Ok(pipeline)
    }

    /// The added tokens that the files give ids to.
    fn numbered_tokens(&self) -> tokenizers::Result<BTreeMap<i64, AddedToken>> {
        let mut tokens = BTreeMap::new();
        for token in self.added_tokens.keys() {
            let id = self.added_tokens.integer(token)?;
            tokens.extend(id.map(|id| (id, AddedToken::from(token, false))));
        }
        let described = self.settings.section("added_tokens_decoder")?;
        for id in described.keys() {
            let own = described.section(id)?;
            let token =
                AddedToken::from(own.text("content")?.unwrap_or_default(), own.is_on("special"));
            let token = token.lstrip(own.is_on("lstrip")).rstrip(own.is_on("rstrip"));
            let token =
                token.single_word(own.is_on("single_word")).normalized(own.is_on("normalized"));
            tokens.insert(id.parse()?, token);
        }
        Ok(tokens)
    }

    fn special(&self, key: &str) -> Option<&str> {
        let &(_, bert, gpt2) = SPECIAL_TOKENS.iter().find(|(own, ..)| *own == key)?;
        match self.special_tokens.get(key).or(self.settings.get(key)) {
            Some(token) => content(token),
            None if self.settings.is_null(key) => None,
            None if self.is_bert => bert,
            None => gpt2,
        }
    }
}

/// A token is saved as its text, or as an object that holds the text.
fn content(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}
