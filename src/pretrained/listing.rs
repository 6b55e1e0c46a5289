//! What became of each tensor in a checkpoint's files.

use std::collections::{HashMap, HashSet};

use super::lookup::Lookup;
use super::weights::Stored;
use crate::error::{Error, Result, error};

/// The ends of the names of the constants that older versions of transformers saved.
const BUFFERS: [&str; 6] = [
    ".attn.bias",
    ".attention.bias",
    ".masked_bias",
    ".inv_freq",
    ".position_ids",
    ".token_type_ids",
];

/// What pretraining leaves among ViT's embeddings. A classifier has no use for it.
const MASK_TOKEN: &str = ".mask_token";

/// What a classifier's last layer is, or is inside.
const CLASSIFIERS: [&str; 2] = ["classifier.", "score."];

/// A tensor in a checkpoint's files.
#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "extract"), expect(dead_code))]
pub(crate) struct Listed {
    pub name: String,
    pub shape: Vec<usize>,
    pub role: Role,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Role {
    Parameter,
    /// A base model's weight under an adapter, or one that a job did not choose.
    Frozen,
    /// A copy of the weight of this name.
    Tied(String),
    /// A base model's weight of which the adapter has its own, or which goes by another name.
    Replaced,
    Buffer,
    Unused,
}

impl Role {
    /// Why a tensor is not a parameter.
    #[cfg(feature = "extract")]
    pub fn reason(&self) -> Option<String> {
        match self {
            Self::Parameter => None,
            Self::Frozen => Some("frozen under the adapter".to_owned()),
            Self::Tied(other) => Some(format!("tied to {other}")),
            Self::Replaced => Some("replaced by the adapter".to_owned()),
            Self::Buffer => Some("a buffer".to_owned()),
            Self::Unused => Some("not used by the model".to_owned()),
        }
    }
}

#[derive(Default)]
pub(super) struct Listing<'a> {
    /// What the network loaded, in order.
    pub used: Vec<Listed>,
    /// The tensors that another stands in for.
    pub spare: HashMap<&'a str, Role>,
}

impl Listing<'_> {
    /// Every tensor in the files: first those that are used, in order.
    ///
    /// A whole module may be left over, such as the head of another task. A tensor that is left
    /// over inside a module that runs shows that the weights are those of another network.
    pub fn finish(self, lookup: Lookup<'_>) -> Result<Vec<Listed>> {
        let used: HashSet<_> = self.used.iter().map(|listed| listed.name.as_str()).collect();
        let top_module = |name| lookup.naming.without_prefix(name).split('.').next();
        let running: HashSet<_> = used.iter().map(|&name| top_module(name)).collect();

        let of_base = lookup.base.tensors().map(|stored| (stored, false));
        let of_adapter = lookup.adapter.iter().flat_map(|(_, weights)| weights.tensors());
        let mut others = Vec::new();
        for (stored, is_adapters) in of_base.chain(of_adapter.map(|stored| (stored, true))) {
            let name = stored.name;
            if used.contains(name) {
                continue;
            }
            let role = match self.spare.get(name) {
                Some(role) => role.clone(),
                None if BUFFERS.iter().any(|end| name.ends_with(end)) => Role::Buffer,
                None if name.contains(".original_module.") => Role::Unused,
                None if lookup.new_head.is_some()
                    && CLASSIFIERS.iter().any(|module| name.starts_with(module)) =>
                {
                    Role::Unused
                }
                None if is_adapters || name.contains(".lora_") => {
                    return Err(no_place_for(stored).help(
                        "use an adapter's own folder, with the base model that it was trained on",
                    ));
                }
                None if running.contains(&top_module(name)) && !name.ends_with(MASK_TOKEN) => {
                    return Err(no_place_for(stored).help(
                        "use the config.json that was saved with these weights; to drop a part on \
                         purpose, load the model in transformers and `save_pretrained` it",
                    ));
                }
                None => Role::Unused,
            };
            let shape = stored.ty().map(|ty| ty.shape).unwrap_or_default();
            others.push(Listed { name: name.to_owned(), shape, role });
        }
        Ok([self.used, others].concat())
    }
}

fn no_place_for(stored: Stored<'_>) -> Error {
    error!(Format, "the model has no place for `{}`", stored.name)
        .detail(format_args!("in {}", stored.path().display()))
}
