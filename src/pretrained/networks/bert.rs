//! BERT and DistilBERT, as classifiers of whole texts.

use super::layers::{
    Activation, activation, attend, heads, padding_row, residual, without_padding,
};
use super::{Config, Limits, Loader, Network, Projection, Table};
use crate::array::DType;
use crate::error::Result;
use crate::graph::Tensor;
use crate::nn::LayerNorm;
use crate::ops::AttentionMask;

struct Bert {
    tokens: Table,
    positions: Table,
    /// The kinds of segment. A single text is all of the first.
    segments: Option<Table>,
    norm: LayerNorm,
    blocks: Vec<Block>,
    pooler: Projection,
    pooler_activation: Activation,
    classifier: Projection,
    classes: usize,
    head_width: usize,
    activation: Activation,
}

struct Block {
    query: Projection,
    key: Projection,
    value: Projection,
    attention_out: Projection,
    attention_norm: LayerNorm,
    up: Projection,
    down: Projection,
    mlp_norm: LayerNorm,
}

/// What the two families do not share, which is mostly their names.
struct Family {
    width: usize,
    inner: usize,
    depth: usize,
    heads_key: &'static str,
    activation_key: &'static str,
    epsilon: f64,
    segments: Option<usize>,
    embeddings: &'static str,
    layers: &'static str,
    /// In the order of the fields of [`Block`].
    block: [&'static str; 8],
    pooler: &'static str,
    pooler_activation: Activation,
}

pub(super) fn build(config: &Config, loader: &mut Loader<'_>) -> Result<Box<dyn Network>> {
    config.refuse(&["is_decoder"])?;
    config.allow_only("position_embedding_type", "absolute")?;
    let family = Family {
        width: config.size("hidden_size")?.unwrap_or(768),
        inner: config.size("intermediate_size")?.unwrap_or(3072),
        depth: config.size("num_hidden_layers")?.unwrap_or(12),
        heads_key: "num_attention_heads",
        activation_key: "hidden_act",
        epsilon: config.number("layer_norm_eps")?.unwrap_or(1e-12),
        segments: Some(config.size("type_vocab_size")?.unwrap_or(2)),
        embeddings: "bert.embeddings",
        layers: "bert.encoder.layer",
        block: [
            "attention.self.query",
            "attention.self.key",
            "attention.self.value",
            "attention.output.dense",
            "attention.output.LayerNorm",
            "intermediate.dense",
            "output.dense",
            "output.LayerNorm",
        ],
        pooler: "bert.pooler.dense",
        pooler_activation: |x| x.tanh(),
    };
    build_family(config, loader, &family)
}

pub(super) fn build_distilled(
    config: &Config,
    loader: &mut Loader<'_>,
) -> Result<Box<dyn Network>> {
    let family = Family {
        width: config.size(config.key_or_alias("dim", "hidden_size"))?.unwrap_or(768),
        inner: config.size("hidden_dim")?.unwrap_or(3072),
        depth: config.size(config.key_or_alias("n_layers", "num_hidden_layers"))?.unwrap_or(6),
        heads_key: config.key_or_alias("n_heads", "num_attention_heads"),
        activation_key: "activation",
        epsilon: 1e-12,
        segments: None,
        embeddings: "distilbert.embeddings",
        layers: "distilbert.transformer.layer",
        block: [
            "attention.q_lin",
            "attention.k_lin",
            "attention.v_lin",
            "attention.out_lin",
            "sa_layer_norm",
            "ffn.lin1",
            "ffn.lin2",
            "output_layer_norm",
        ],
        pooler: "pre_classifier",
        pooler_activation: |x| x.relu(),
    };
    build_family(config, loader, &family)
}

fn build_family(
    config: &Config,
    loader: &mut Loader<'_>,
    family: &Family,
) -> Result<Box<dyn Network>> {
    let &Family { width, inner, epsilon, .. } = family;
    let head_width = width / heads(config, family.heads_key, 12, width)?;
    let activation = activation(config, family.activation_key, "gelu")?;
    let vocabulary = config.size("vocab_size")?.unwrap_or(30522);
    let positions = config.size("max_position_embeddings")?.unwrap_or(512);
    let named = Some(config.section("id2label")?.keys().count()).filter(|&classes| classes > 0);
    let classes = loader.rows("classifier", named.or(config.size("num_labels")?).unwrap_or(2));

    let name = |part: &str| format!("{}.{part}", family.embeddings);
    let padding = padding_row(config, Some(0), loader.rows(&name("word_embeddings"), vocabulary))?;
    let mut table = |part, rows, padding| loader.table(&name(part), [rows, width], padding);
    let tokens = table("word_embeddings", vocabulary, padding)?;
    let positions = table("position_embeddings", positions, None)?;
    let segments =
        family.segments.map(|rows| table("token_type_embeddings", rows, None)).transpose()?;
    let norm = loader.layer_norm(&name("LayerNorm"), width, epsilon)?;
    let block = |index: usize| {
        let [query, key, value, attention_out, attention_norm, up, down, mlp_norm] =
            family.block.map(|part| format!("{}.{index}.{part}", family.layers));
        Ok(Block {
            query: loader.linear(&query, [width, width], true)?,
            key: loader.linear(&key, [width, width], true)?,
            value: loader.linear(&value, [width, width], true)?,
            attention_out: loader.linear(&attention_out, [width, width], true)?,
            attention_norm: loader.layer_norm(&attention_norm, width, epsilon)?,
            up: loader.linear(&up, [width, inner], true)?,
            down: loader.linear(&down, [inner, width], true)?,
            mlp_norm: loader.layer_norm(&mlp_norm, width, epsilon)?,
        })
    };
    Ok(Box::new(Bert {
        tokens,
        positions,
        segments,
        norm,
        blocks: (0..family.depth).map(block).collect::<Result<_>>()?,
        pooler: loader.linear(family.pooler, [width, width], true)?,
        pooler_activation: family.pooler_activation,
        classifier: loader.linear("classifier", [width, classes], true)?,
        classes,
        head_width,
        activation,
    }))
}

impl Network for Bert {
    fn logits<'g>(
        &self,
        ids: Tensor<'g>,
        is_token: Option<Tensor<'g>>,
        dtype: DType,
    ) -> Tensor<'g> {
        let mask = without_padding(AttentionMask::none(), is_token);
        let mut x = self.tokens.forward(ids) + self.positions.by_position(ids);
        if let Some(segments) = &self.segments {
            x += segments.forward(ids.graph().arange(1));
        }
        x = self.norm.forward(x);
        for (index, block) in self.blocks.iter().enumerate() {
            let all = x.cast(dtype);
            // Only the first position is classified, so the last block computes no other.
            if index + 1 == self.blocks.len() {
                x = x.slice(1, ..1);
            }
            let heads = [
                block.query.forward(x.cast(dtype)),
                block.key.forward(all),
                block.value.forward(all),
            ];
            let mixed = attend(heads, self.head_width, mask);
            x = block.attention_norm.forward(residual(x, block.attention_out.forward(mixed)));

            let hidden = (self.activation)(block.up.forward(x.cast(dtype)));
            x = block.mlp_norm.forward(residual(x, block.down.forward(hidden)));
        }
        let pooled = self.pooler.forward(x.squeeze(1).cast(dtype));
        self.classifier.forward((self.pooler_activation)(pooled))
    }

    fn limits(&self) -> Limits {
        let (vocabulary, positions) = (self.tokens.rows, self.positions.rows);
        Limits { vocabulary, positions, classes: Some(self.classes) }
    }
}
