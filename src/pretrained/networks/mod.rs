//! The architectures that are supported. To add one, write its file and give it a row in the table.

mod bert;
mod gpt2;
mod layers;
mod llama;
mod rotary;

pub(super) use layers::{Projection, Table};

use super::adapter::Adapter;
use super::config::{Config, with_way_out};
use super::loader::Loader;
use crate::array::DType;
use crate::error::{Result, error};
use crate::graph::Tensor;

pub(super) trait Network: Send + Sync {
    /// `ids` and `is_token` are `[batch, positions]`. Matrix products run in `dtype`.
    fn logits<'g>(&self, ids: Tensor<'g>, is_token: Option<Tensor<'g>>, dtype: DType)
    -> Tensor<'g>;

    fn limits(&self) -> Limits;
}

#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "extract"), expect(dead_code))]
pub(super) struct Limits {
    pub vocabulary: usize,
    pub positions: usize,
    /// `None` for a language model.
    pub classes: Option<usize>,
}

#[derive(Debug)]
pub(super) struct Architecture {
    pub model_type: &'static str,
    pub class: &'static str,
    /// The class without a head, which can be all that the files need to hold if the head is tied.
    bare_class: Option<&'static str>,
    /// PEFT's name for what the class does.
    task: &'static str,
    /// What the names of the weights begin with, apart from the head's.
    pub prefix: &'static str,
    pub build: fn(&Config, &mut Loader<'_>) -> Result<Box<dyn Network>>,
}

static ARCHITECTURES: [Architecture; 5] = [
    Architecture {
        model_type: "gpt2",
        class: "GPT2LMHeadModel",
        bare_class: Some("GPT2Model"),
        task: "CAUSAL_LM",
        prefix: "transformer.",
        build: gpt2::build,
    },
    Architecture {
        model_type: "llama",
        class: "LlamaForCausalLM",
        bare_class: Some("LlamaModel"),
        task: "CAUSAL_LM",
        prefix: "model.",
        build: llama::build,
    },
    Architecture {
        model_type: "qwen2",
        class: "Qwen2ForCausalLM",
        bare_class: Some("Qwen2Model"),
        task: "CAUSAL_LM",
        prefix: "model.",
        build: llama::build_qwen2,
    },
    Architecture {
        model_type: "bert",
        class: "BertForSequenceClassification",
        bare_class: None,
        task: "SEQ_CLS",
        prefix: "bert.",
        build: bert::build,
    },
    Architecture {
        model_type: "distilbert",
        class: "DistilBertForSequenceClassification",
        bare_class: None,
        task: "SEQ_CLS",
        prefix: "distilbert.",
        build: bert::build_distilled,
    },
];

impl Architecture {
    /// An adapter's task decides the head, whatever the base model was trained for.
    pub fn of(config: &Config, adapter: Option<&Adapter>) -> Result<&'static Self> {
        let Some(model_type) = config.text("model_type")? else {
            return Err(config.invalid("model_type", "the kind of model, such as \"gpt2\""));
        };
        let class =
            adapter.and_then(Adapter::class).or(config.texts("architectures")?.first().copied());
        let task = adapter.map(|adapter| adapter.config.text("task_type")).transpose()?.flatten();
        let fits = |own: &&Self| match (task, class) {
            (Some(task), _) => task == own.task,
            (None, Some(class)) => {
                class.eq_ignore_ascii_case(own.class) || Some(class) == own.bare_class
            }
            (None, None) => true,
        };
        let found = ARCHITECTURES.iter().find(|own| own.model_type == model_type).filter(fits);
        let Some(architecture) = found else {
            let task = task.map_or(String::new(), |task| format!(", adapted for {task}"));
            let (class, path) = (class.unwrap_or(model_type), config.path().display());
            let supported: Vec<_> = ARCHITECTURES.iter().map(|own| own.class).collect();
            let error = error!(
                Format,
                "the architecture {class} (model type `{model_type}`{task}) is not supported"
            );
            let error = error.detail(format_args!("in {path}"));
            return Err(with_way_out(
                error.detail(format_args!("supported: {}", supported.join(", "))),
            ));
        };
        config.refuse(&[
            "add_cross_attention",
            "auto_map",
            "per_layer_config",
            "pruned_heads",
            "quantization_config",
        ])?;
        config.allow_only("is_causal", architecture.task == "CAUSAL_LM")?;
        Ok(architecture)
    }
}
