//! What an export changed about a model, as far as its file shows.

use std::collections::{HashMap, HashSet};

use super::document::{Document, Uses};
use super::parameters::{Initializer, Marks};
use super::stored::Folder;
use super::{limits, proto};

pub struct Evidence<'a> {
    pub document: &'a Document,
    pub folder: &'a Folder,
    pub nodes: &'a [&'a proto::Node],
    pub marks: &'a Marks<'a>,
    pub uses: &'a Uses<'a>,
    pub initializers: &'a [Initializer],
}

impl Evidence<'_> {
    pub fn warnings(&self) -> Vec<String> {
        let checks = [
            Self::newer_opset,
            Self::renamed,
            Self::folded_batch_norm,
            Self::split,
            Self::merged,
            Self::buffers,
            Self::frozen,
            Self::padding,
            Self::label_smoothing,
            Self::random,
        ];
        checks.iter().filter_map(|check| check(self)).collect()
    }

    fn parameters(&self) -> impl Iterator<Item = &Initializer> {
        self.initializers.iter().filter(|initializer| initializer.is_parameter())
    }

    fn names(&self, chosen: impl Fn(&Initializer) -> bool) -> Option<String> {
        listed(self.parameters().filter(|it| chosen(it)).map(|it| it.name.as_str()))
    }

    /// The flag that keeps the exporter that wrote this file from changing weights.
    fn flag(&self) -> &'static str {
        if self.marks.has_signature { "`optimize=False`" } else { "`do_constant_folding=False`" }
    }

    fn is_used_by(&self, name: &str, operator: &str, position: usize) -> bool {
        self.uses.of(name).iter().any(|&(node, at)| node.is(operator) && at == position)
    }

    /// The start of a tensor's values, which is enough to recognise it by.
    fn head(&self, name: &str, len: usize) -> Option<Vec<f64>> {
        let tensor = self.document.graph.initializers.iter().find(|it| it.name == name)?;
        Some(self.folder.head(tensor, len).ok()?.to_vec())
    }

    fn newer_opset(&self) -> Option<String> {
        let (opset, newest) = (self.document.opset, *limits::OPSETS.end());
        (opset > newest).then(|| {
            format!(
                "opset {opset} is newer than this version of pergrad, which reads its operators \
                 as in opset {newest}; export with `opset_version={newest}` to be sure"
            )
        })
    }

    fn renamed(&self) -> Option<String> {
        let declared: HashSet<_> = self.marks.declared.iter().copied().collect();
        let names = self.names(|it| {
            let made_up = match self.marks.has_signature {
                true => !declared.contains(it.name.as_str()),
                false => it.name.starts_with("onnx::"),
            };
            made_up && !self.is_folded_batch_norm(it)
        })?;
        Some(format!(
            "the exporter renamed some weights, and may have transposed or combined them, so \
             their gradients are in the file's layout: {names}; export with {} to keep PyTorch's",
            self.flag()
        ))
    }

    fn is_folded_batch_norm(&self, it: &Initializer) -> bool {
        it.name.starts_with("onnx::Conv")
            || self.marks.has_signature && it.name.ends_with(".weight_bias")
    }

    fn folded_batch_norm(&self) -> Option<String> {
        // A convolution that had a bias keeps its names, but the norm's parameters are gone.
        let signature = self.marks.signature;
        let stored: HashSet<_> = self.initializers.iter().map(|it| it.name.as_str()).collect();
        let has_norm = self.nodes.iter().any(|node| node.is("BatchNormalization"));
        let lost = self.marks.declared.iter().copied().filter(|name| {
            let statistic = |layer| signature.contains(&format!("'{layer}.running_var'"));
            !has_norm
                && !stored.contains(name)
                && name.strip_suffix(".weight").is_some_and(statistic)
        });
        let names = self.names(|it| self.is_folded_batch_norm(it));
        let names = names.or_else(|| listed(lost.take(MAX_SEARCHED)))?;
        Some(format!(
            "the exporter folded BatchNorm into the layer before it, so gradients and their norms \
             are those of the folded weights, not PyTorch's: {names}; export with {} to keep both",
            self.flag()
        ))
    }

    fn split(&self) -> Option<String> {
        let stored: HashSet<_> = self.parameters().map(|it| it.name.as_str()).collect();
        let marked = self.parameters().find_map(|copy| {
            let sources = self.marks.folded_from(&copy.name)?;
            Some((sources.into_iter().find(|it| stored.contains(it) && *it != copy.name)?, copy))
        });
        let (original, copy) = marked.or_else(|| self.transposed_embedding())?;
        Some(format!(
            "`{}` is a copy of `{original}`: the exporter split a tied weight in two, so norms \
             lack the cross term between its uses; export with {} to keep it whole",
            copy.name,
            self.flag()
        ))
    }

    /// An embedding, and another parameter whose first row is the embedding's first column.
    fn transposed_embedding(&self) -> Option<(&str, &Initializer)> {
        const COMPARED: usize = 8;
        let tables = self.parameters().filter(|it| self.is_used_by(&it.name, "Gather", 0));
        tables.take(MAX_SEARCHED).find_map(|table| {
            let &[rows, width] = &table.shape[..] else { return None };
            let count = rows.min(COMPARED);
            let values = self.head(&table.name, count * width)?;
            let column: Vec<_> = values.into_iter().step_by(width.max(1)).collect();
            let distinctive = column.iter().any(|&value| value != column[0]);
            let others = self.parameters().filter(|it| it.shape == [width, rows] && *it != table);
            let mut others = others.take(MAX_SEARCHED).filter(|_| distinctive);
            let copy = others.find(|it| self.head(&it.name, count).as_ref() == Some(&column))?;
            Some((table.name.as_str(), copy))
        })
    }

    fn merged(&self) -> Option<String> {
        let (names, flag) = if self.marks.has_signature {
            // A vector that is gone, while one of the same role serves several nodes.
            let stored: HashSet<_> = self.initializers.iter().map(|it| it.name.as_str()).collect();
            let folded = self.parameters().filter_map(|it| self.marks.folded_from(&it.name));
            let folded: HashSet<_> = folded.flatten().collect();
            let gone = |name: &&&str| !stored.contains(**name) && !folded.contains(**name);
            let role = |name: &str| name.rsplit('.').next().unwrap_or("").to_owned();
            let lost: HashSet<_> =
                self.marks.declared.iter().filter(gone).map(|it| role(it)).collect();
            let is_uniform = |it: &Initializer| {
                self.head(&it.name, 64).is_some_and(|head| head.iter().all(|&x| x == head[0]))
            };
            let shared = self.parameters().filter(|it| self.uses.of(&it.name).len() > 1);
            let suspects = shared.filter(|it| lost.contains(&role(&it.name))).take(MAX_SEARCHED);
            (listed(suspects.filter(|it| is_uniform(it)).map(|it| it.name.as_str())), self.flag())
        } else {
            // The older exporter leaves an `Identity` in the place of each weight that it drops.
            let mut copies: HashMap<&str, usize> = HashMap::new();
            for node in self.document.graph.nodes.iter().filter(|node| node.is("Identity")) {
                node.inputs.iter().for_each(|name| *copies.entry(name).or_default() += 1);
            }
            let names = self.names(|it| copies.contains_key(it.name.as_str()));
            (names, "`keep_initializers_as_inputs=True`")
        };
        Some(format!(
            "the exporter merged weights that were equal, such as those of fresh norm layers, so \
             each of these gets the sum of several gradients: {}; export with {flag} to keep them \
             apart",
            names?
        ))
    }

    fn buffers(&self) -> Option<String> {
        const HINTS: [&str; 9] =
            ["running_", "mask", "inv_freq", "cached", "buffer", "mean", "std", "cos", "sin"];
        let names = self.names(|it| {
            let last = it.name.rsplit('.').next().unwrap_or("");
            let hinted = |hint: &&str| last.starts_with(hint) || last.ends_with(hint);
            let learned = last.contains("token") || last.contains("log");
            !self.marks.has_signature && !learned && (last == "pe" || HINTS.iter().any(hinted))
        })?;
        Some(format!(
            "this file does not mark buffers, and these count as parameters although they are \
             named like buffers: {names}; leave them out with `--exclude`, or export with \
             `dynamo=True`"
        ))
    }

    fn frozen(&self) -> Option<String> {
        let is_adapter = |it: &Initializer| it.name.to_lowercase().contains("lora_");
        let mixed = self.parameters().any(is_adapter) && !self.parameters().all(is_adapter);
        mixed.then(|| {
            "ONNX does not record `requires_grad`, so the weights beside the LoRA adapters count \
             as parameters too; choose the adapters alone with `--params '*lora_*'`"
                .to_owned()
        })
    }

    fn padding(&self) -> Option<String> {
        // PyTorch starts the row at zero and never changes it. It is nearly always row 0 or 1.
        let has_zero_row = |table: &&Initializer| {
            let &[(3..), width @ (1..)] = &table.shape[..] else { return false };
            self.head(&table.name, 3 * width).is_some_and(|head| {
                let zero = |row: &[f64]| row.iter().all(|&value| value == 0.0);
                head.chunks(width).filter(|row| zero(row)).count() == 1
            })
        };
        let is_lost = |&(node, at): &(&proto::Node, usize)| {
            node.is("Gather") && at == 0 && node.call_of("embedding.default").is_none()
        };
        let tables = self.parameters().filter(|it| self.uses.of(&it.name).iter().any(is_lost));
        let names = listed(tables.take(MAX_SEARCHED).filter(has_zero_row).map(|it| &*it.name))?;
        Some(format!(
            "a row of zeros suggests a `padding_idx` in {names}; ONNX does not record it, so that \
             row gets a gradient wherever padding reaches the loss; mask the padding in the model, \
             or leave the table out with `--exclude`"
        ))
    }

    fn label_smoothing(&self) -> Option<String> {
        let mut losses = self.nodes.iter().filter(|node| node.is("SoftmaxCrossEntropyLoss"));
        let (node, amount) = losses.find_map(|it| Some((it, it.label_smoothing()?)))?;
        Some(format!(
            "the exporter dropped `label_smoothing={amount}` from {}, so losses and gradients are \
             those without it; write the smoothing out with `log_softmax` in the model",
            node.label()
        ))
    }

    fn random(&self) -> Option<String> {
        let graph = &self.document.graph;
        let constants = graph.nodes.iter().filter(|node| node.is("Constant"));
        let constants = constants.filter_map(|node| {
            Some((node.outputs.first()?, node.attribute("value")?.tensor.as_deref()?))
        });
        let stored = graph.initializers.iter().map(|tensor| (&tensor.name, tensor));
        let values: HashMap<_, _> = constants.chain(stored).collect();
        let is_off = |name: Option<&String>| {
            let value = name.and_then(|name| self.folder.head(values.get(name)?, 1).ok());
            value.is_some_and(|value| value.to_vec::<f64>() == [0.0])
        };
        let drops = |node: &proto::Node| {
            let training = node.inputs.get(2).filter(|name| values.contains_key(name));
            node.is("Dropout")
                && training.is_some()
                && !is_off(training)
                && !is_off(node.inputs.get(1))
        };
        let draws =
            |node: &proto::Node| node.operator.starts_with("Random") || node.is("Bernoulli");
        let node = self.nodes.iter().find(|node| drops(node) || draws(node))?;
        Some(format!(
            "{} draws random numbers, so gradients vary with the draw; if that is not meant, call \
             `model.eval()` before exporting",
            node.label()
        ))
    }
}

/// Bounds the candidates whose values are read, so that opening a file stays quick.
const MAX_SEARCHED: usize = 64;

/// The first few names, and how many more there are. `None` if there are none.
fn listed<'a>(names: impl Iterator<Item = &'a str>) -> Option<String> {
    const SHOWN: usize = 3;
    let names: Vec<_> = names.collect();
    let shown: Vec<_> = names.iter().take(SHOWN).map(|name| format!("`{name}`")).collect();
    match names.len() {
        0 => None,
        1..=SHOWN => Some(shown.join(", ")),
        count => Some(format!("{} and {} more", shown.join(", "), count - SHOWN)),
    }
}
