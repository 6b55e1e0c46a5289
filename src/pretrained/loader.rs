//! Makes layers of a checkpoint's tensors, one tensor at a time.
//!
//! A network asks for its layers by the names that transformers gives them today. The loader checks
//! each tensor's shape, and applies any adapter.

use super::layers::{Convolution, Correction, Norm, Projection, Table};
use super::listing::{Listed, Listing, Role};
use super::lookup::{ADAPTER_PREFIX, Found, Lookup, as_adapted};
use super::weights::Stored;
use crate::array::{Array, DType, TensorType};
use crate::error::{Result, ensure, error};
use crate::graph::{Variable, VariableInfo, Variables};
use crate::nn::{BatchNorm, Conv, Embedding, LayerNorm, Linear, Lora, RmsNorm};
use crate::ops::Sliding;
use crate::runtime::{Init, Store};

const HEAD: &str = "lm_head";
const HEAD_WEIGHT: &str = "lm_head.weight";

/// The names of a correction's factors, in a layer that multiplies and in one that looks up.
const FACTORS: [&str; 2] = ["lora_A.weight", "lora_B.weight"];
const TABLE_FACTORS: [&str; 2] = ["lora_embedding_A", "lora_embedding_B"];

pub(super) enum Destination<'a> {
    /// With a test of a parameter's name. Those that fail it are frozen.
    Store(&'a mut Store, &'a dyn Fn(&str) -> bool),
    /// A dry run, which checks every name and shape and keeps no values.
    Nowhere(Variables),
}

pub(super) struct Loader<'a> {
    lookup: Lookup<'a>,
    destination: Destination<'a>,
    listing: Listing<'a>,
    parameters: Vec<Variable>,
    embeddings: Vec<Embedding>,
    started: Vec<String>,
    is_untied: bool,
}

pub(super) struct Loaded {
    pub parameters: Vec<Variable>,
    /// Every table, and every adapter's factor that is looked up as one.
    pub embeddings: Vec<Embedding>,
    /// The modules to which a new adapter gave corrections.
    pub started: Vec<String>,
    /// Whether the head has a weight of its own, though the configuration ties it.
    pub is_untied: bool,
    /// Every tensor in the files: first those that are used, in order.
    pub tensors: Vec<Listed>,
}

impl<'a> Loader<'a> {
    pub fn new(lookup: Lookup<'a>, destination: Destination<'a>) -> Self {
        Self {
            lookup,
            destination,
            listing: Listing::default(),
            parameters: Vec::new(),
            embeddings: Vec::new(),
            started: Vec::new(),
            is_untied: false,
        }
    }

    pub fn finish(self) -> Result<Loaded> {
        let tensors = self.listing.finish(self.lookup)?;
        let Self { parameters, embeddings, started, is_untied, .. } = self;
        Ok(Loaded { parameters, embeddings, started, is_untied, tensors })
    }

    /// The type of the parameters, and so of the residual stream.
    pub fn dtype(&self) -> DType {
        match &self.destination {
            Destination::Store(store, _) => store.parameter_dtype(),
            Destination::Nowhere(_) => DType::F32,
        }
    }

    /// How many rows a module's weight has. An adapter may bring more tokens, or other classes.
    pub fn rows(&self, module: &str, configured: usize) -> usize {
        let own = self.lookup.in_adapter(&format!("{module}.weight"));
        let rows = own.and_then(|found| found.stored.ty().ok()?.shape.first().copied());
        rows.filter(|&rows| rows > 0).unwrap_or(configured)
    }

    pub fn weight(&mut self, name: &str, shape: &[usize]) -> Result<Variable> {
        self.load(self.lookup.require(name)?, name, shape)
    }

    pub fn linear(
        &mut self,
        module: &str,
        [inputs, outputs]: [usize; 2],
        bias: bool,
    ) -> Result<Projection> {
        let weight = self.weight(&format!("{module}.weight"), &[outputs, inputs])?;
        let bias = self.bias(module, outputs, bias)?;
        self.adapted(module, Linear::from_variables(weight, bias), [inputs, outputs])
    }

    /// A classifier's last layer.
    pub fn classifier(
        &mut self,
        module: &str,
        sizes: [usize; 2],
        bias: bool,
    ) -> Result<Projection> {
        let Some(deviation) = self.lookup.new_head else { return self.linear(module, sizes, bias) };
        let [inputs, outputs] = sizes;
        let prefix = if self.lookup.adapter.is_some() { ADAPTER_PREFIX } else { "" };
        let mut start = |part, shape, init| {
            let name = format!("{prefix}{module}.{part}");
            if !self.is_chosen(&name) {
                tracing::warn!(
                    "`{name}` is new, so it is trained whatever --params and --exclude say"
                );
            }
            self.start(name, shape, init, true)
        };
        let weight = start("weight", vec![outputs, inputs], Init::Normal(deviation))?;
        let bias = bias.then(|| start("bias", vec![outputs], Init::Constant(0.0))).transpose()?;
        Ok(Projection::Plain(Linear::from_variables(weight, bias)))
    }

    /// The layer before that. A new head takes over the one in the files, if there is one.
    pub fn hidden_layer(&mut self, module: &str, width: usize) -> Result<Projection> {
        match self.lookup.find(&format!("{module}.weight")) {
            Some(_) => self.linear(module, [width; 2], true),
            None => self.classifier(module, [width; 2], true),
        }
    }

    /// GPT-2's `Conv1D`: a linear layer whose weight is `[inputs, outputs]`.
    pub fn transposed_linear(&mut self, module: &str, sizes: [usize; 2]) -> Result<Projection> {
        let weight = self.weight(&format!("{module}.weight"), &sizes)?;
        let bias = self.bias(module, sizes[1], true)?;
        self.adapted(module, Linear::from_variables(weight, bias).transposed(), sizes)
    }

    pub fn convolution(
        &mut self,
        module: &str,
        [inputs, outputs]: [usize; 2],
        [height, width]: [usize; 2],
        sliding: Sliding,
        bias: bool,
    ) -> Result<Convolution> {
        let weight = self.weight(&format!("{module}.weight"), &[outputs, inputs, height, width])?;
        let bias = self.bias(module, outputs, bias)?;
        let shapes = |rank| [vec![rank, inputs, height, width], vec![outputs, rank, 1, 1]];
        let correction = self.correction(module, FACTORS, shapes)?.map(|factors| Correction {
            a: Conv::from_variables(factors.a, None, sliding.clone()),
            b: Conv::from_variables(factors.b, None, Sliding::new()),
            scale: factors.scale,
        });
        Ok(Convolution { base: Conv::from_variables(weight, bias, sliding), correction })
    }

    pub fn layer_norm(&mut self, module: &str, width: usize, epsilon: f64) -> Result<Norm> {
        let weight = self.weight(&format!("{module}.weight"), &[width])?;
        let bias = self.bias(module, width, true)?;
        Ok(Norm::Layer(LayerNorm { weight, bias, epsilon }))
    }

    pub fn rms_norm(&mut self, module: &str, width: usize, epsilon: f64) -> Result<Norm> {
        let weight = self.weight(&format!("{module}.weight"), &[width])?;
        Ok(Norm::Rms(RmsNorm { weight, epsilon }))
    }

    pub fn batch_norm(&mut self, module: &str, channels: usize) -> Result<BatchNorm> {
        let name = |part: &str| format!("{module}.{part}");
        let weight = self.weight(&name("weight"), &[channels])?;
        let bias = self.weight(&name("bias"), &[channels])?;
        let mut statistic = |part| {
            let found = self.lookup.require(&name(part))?;
            check_floats(found.stored, &[channels])?;
            self.buffer(found, &name(part), self.dtype().widened())
        };
        let statistics = [statistic("running_mean")?, statistic("running_var")?];
        // PyTorch too starts the count at zero if a file has none.
        let count = name("num_batches_tracked");
        let count = match self.lookup.find(&count) {
            Some(found) => self.buffer(found, &count, DType::I64)?,
            None => self.state(&count, 0i64.into())?,
        };
        Ok(BatchNorm::from_variables([weight, bias], statistics, count))
    }

    pub fn table(
        &mut self,
        module: &str,
        shape: [usize; 2],
        padding: Option<usize>,
    ) -> Result<Table> {
        let found = self.lookup.require(&format!("{module}.weight"))?;
        self.table_of(found, module, shape, padding)
    }

    /// A language model's table of tokens. If it is tied, it may be saved under the head's name.
    pub fn token_table(
        &mut self,
        module: &str,
        shape: [usize; 2],
        padding: Option<usize>,
        tied: bool,
    ) -> Result<Table> {
        let found = match self.lookup.require(&format!("{module}.weight")) {
            Err(lack) if tied => self.lookup.find(HEAD_WEIGHT).ok_or(lack)?,
            found => found?,
        };
        self.table_of(found, module, shape, padding)
    }

    /// A language model's head, which may be tied to its table.
    pub fn head(&mut self, table: &Table, vocabulary: usize, tied: bool) -> Result<Projection> {
        let rows = self.rows(HEAD, vocabulary);
        if !tied {
            return self.linear(HEAD, [table.width, rows], false);
        }
        let lookup = self.lookup;
        let table_name = format!("{}.weight", table.module);
        let saved_whole = |name| lookup.in_adapter(name).filter(|found| found.trainable);
        // PEFT trains a copy of a module that it saves whole, and so unties it.
        let own = match (saved_whole(HEAD_WEIGHT), saved_whole(&table_name)) {
            (Some(head), _) => Some(head),
            (None, Some(_)) => {
                let untouched = lookup.find(HEAD_WEIGHT).or_else(|| lookup.in_base(&table_name));
                Some(untouched.map_or_else(|| lookup.require(HEAD_WEIGHT), Ok)?)
            }
            (None, None) => self.head_unless_a_copy(&table_name)?,
        };
        let weight = match own {
            Some(found) => self.load(found, HEAD_WEIGHT, &[rows, table.width])?,
            None => table.base.weight,
        };
        self.adapted(HEAD, Linear::from_variables(weight, None), [table.width, rows])
    }

    /// Some files repeat a tied weight. As in transformers, a head that differs is not tied after all.
    fn head_unless_a_copy(&mut self, table_name: &str) -> Result<Option<Found<'a>>> {
        let lookup = self.lookup;
        let (Some(head), Some(table)) = (lookup.find(HEAD_WEIGHT), lookup.find(table_name)) else {
            return Ok(None);
        };
        let replaced = lookup.in_adapter(table_name).or(lookup.in_adapter(HEAD_WEIGHT)).is_some();
        if replaced || head.stored.read()? == table.stored.read()? {
            self.listing.spare.insert(head.stored.name, Role::Tied(table.stored.name.to_owned()));
            return Ok(None);
        }
        if matches!(self.destination, Destination::Store(..)) {
            let (head, table) = (head.stored.name, table.stored.name);
            tracing::warn!(
                "`{head}` differs from `{table}`, so `tie_word_embeddings` is overruled"
            );
        }
        self.is_untied = true;
        Ok(Some(head))
    }

    fn table_of(
        &mut self,
        found: Found<'a>,
        module: &str,
        [rows, width]: [usize; 2],
        padding: Option<usize>,
    ) -> Result<Table> {
        let rows = self.rows(module, rows);
        let weight = self.load(found, &format!("{module}.weight"), &[rows, width])?;
        let base = Embedding::from_variable(weight, padding);
        let shapes = |rank| [vec![rank, rows], vec![width, rank]];
        let correction =
            self.correction(module, TABLE_FACTORS, shapes)?.map(|factors| Correction {
                a: Embedding::from_variable(factors.a, padding).transposed(),
                b: Linear::from_variables(factors.b, None),
                scale: factors.scale,
            });
        self.embeddings.push(base);
        self.embeddings.extend(correction.as_ref().map(|correction| correction.a));
        Ok(Table { module: module.to_owned(), base, correction, rows, width, dtype: self.dtype() })
    }

    fn bias(&mut self, module: &str, outputs: usize, wanted: bool) -> Result<Option<Variable>> {
        if !wanted {
            return Ok(None);
        }
        self.weight(&format!("{module}.bias"), &[outputs]).map(Some)
    }

    fn adapted(
        &mut self,
        module: &str,
        base: Linear,
        [inputs, outputs]: [usize; 2],
    ) -> Result<Projection> {
        let shapes = |rank| [vec![rank, inputs], vec![outputs, rank]];
        Ok(match self.correction(module, FACTORS, shapes)? {
            Some(Correction { a, b, scale }) => {
                Projection::Adapted(Lora::from_variables(base, [a, b], scale))
            }
            None => Projection::Plain(base),
        })
    }

    /// A module's low-rank correction, if it has one. `shapes` gives its factors' for a rank.
    fn correction(
        &mut self,
        module: &str,
        names: [&str; 2],
        shapes: impl Fn(usize) -> [Vec<usize>; 2],
    ) -> Result<Option<Correction<Variable, Variable>>> {
        let Some((adapter, _)) = self.lookup.adapter else { return Ok(None) };
        let is_table = names == TABLE_FACTORS;
        if adapter.starts(module, !is_table && module != HEAD) {
            let (rank, scale) = adapter.rank_and_scale(module);
            let [a_shape, b_shape] = shapes(rank);
            // As in PEFT. One factor is zero, so the model starts as its base.
            let fan_in: usize = a_shape[1..].iter().product();
            let [a_init, b_init] = if is_table {
                [Init::Constant(0.0), Init::Normal(1.0)]
            } else {
                [Init::Uniform((fan_in as f64).powf(-0.5)), Init::Constant(0.0)]
            };
            let mut start = |factor, shape, init| {
                let name = format!("{ADAPTER_PREFIX}{module}.{factor}");
                let trainable = self.is_chosen(&name);
                self.start(name, shape, init, trainable)
            };
            let a = start(names[0], a_shape, a_init)?;
            let b = start(names[1], b_shape, b_init)?;
            self.started.push(module.to_owned());
            return Ok(Some(Correction { a, b, scale }));
        }
        let factors = names.map(|name| self.lookup.in_adapter(&format!("{module}.{name}")));
        let [Some(a), Some(b)] = factors else { return Ok(None) };
        let module = as_adapted(a.stored.name).trim_end_matches(names[0]).trim_end_matches('.');
        let (rank, scale) = adapter.rank_and_scale(module);
        let [a_shape, b_shape] = shapes(rank);
        let a = self.load(Found { trainable: true, ..a }, a.stored.name, &a_shape)?;
        let b = self.load(Found { trainable: true, ..b }, b.stored.name, &b_shape)?;
        Ok(Some(Correction { a, b, scale }))
    }

    /// A weight of a new adapter or a new head.
    fn start(
        &mut self,
        name: String,
        shape: Vec<usize>,
        init: Init,
        trainable: bool,
    ) -> Result<Variable> {
        let variable = match &mut self.destination {
            Destination::Store(store, _) => {
                let variable = store.parameter(&name, &shape, init)?;
                store.set_trainable(variable, trainable)?;
                variable
            }
            Destination::Nowhere(variables) => {
                let ty = TensorType::new(DType::F32, &shape[..]).checked()?;
                variables.push(VariableInfo { name: name.clone(), ty, trainable })
            }
        };
        if trainable {
            self.parameters.push(variable);
        }
        let role = if trainable { Role::Parameter } else { Role::Frozen };
        self.listing.used.push(Listed { name, shape, role });
        Ok(variable)
    }

    fn is_chosen(&self, name: &str) -> bool {
        match &self.destination {
            Destination::Store(_, is_chosen) => is_chosen(name),
            Destination::Nowhere(_) => true,
        }
    }

    /// The name of the variable for the tensor that was `wanted`. A bare model's names lack the
    /// prefix, which they need once they are saved beside a head's.
    fn name(&self, found: &mut Found<'a>, wanted: &str) -> String {
        let naming = self.lookup.naming;
        let own = found.stored.name;
        let lacks_prefix = wanted.starts_with(naming.prefix) && !own.starts_with(naming.prefix);
        if self.lookup.new_head.is_none() || !lacks_prefix {
            return own.to_owned();
        }
        found.replaces = Some(own);
        naming.as_on_the_hub(wanted)
    }

    fn load(&mut self, mut found: Found<'a>, wanted: &str, shape: &[usize]) -> Result<Variable> {
        let Found { stored, mut trainable, .. } = found;
        check_floats(stored, shape)?;
        let mut name = self.name(&mut found, wanted);
        if trainable && self.lookup.adapter.is_some_and(|(adapter, _)| adapter.is_new()) {
            // A module that a new adapter trains whole is from now on the adapter's.
            name.insert_str(0, ADAPTER_PREFIX);
            found.replaces = Some(stored.name);
        }
        trainable &= self.is_chosen(&name);
        let variable = match &mut self.destination {
            Destination::Store(store, _) => store.imported(&name, stored.read()?, trainable)?,
            Destination::Nowhere(variables) => {
                variables.push(VariableInfo { name: name.clone(), ty: stored.ty()?, trainable })
            }
        };
        if trainable {
            self.parameters.push(variable);
        }
        self.record(name, found, if trainable { Role::Parameter } else { Role::Frozen })?;
        Ok(variable)
    }

    /// A small tensor that no gradient changes.
    fn buffer(&mut self, mut found: Found<'a>, wanted: &str, dtype: DType) -> Result<Variable> {
        let name = self.name(&mut found, wanted);
        self.record(name.clone(), found, Role::Buffer)?;
        self.state(&name, found.stored.read()?.cast(dtype))
    }

    fn state(&mut self, name: &str, value: Array) -> Result<Variable> {
        match &mut self.destination {
            Destination::Store(store, _) => store.state(name, value),
            Destination::Nowhere(variables) => {
                let ty = value.ty().clone();
                Ok(variables.push(VariableInfo { name: name.to_owned(), ty, trainable: false }))
            }
        }
    }

    fn record(&mut self, name: String, found: Found<'a>, role: Role) -> Result<()> {
        self.listing.used.push(Listed { name, shape: found.stored.ty()?.shape, role });
        if let Some(name) = found.replaces {
            self.listing.spare.insert(name, Role::Replaced);
        }
        Ok(())
    }
}

fn check_floats(stored: Stored<'_>, shape: &[usize]) -> Result<()> {
    let name = stored.name;
    let ty = stored.ty()?;
    let path = stored.path().display();
    ensure!(ty.dtype.is_float(), Format, "`{name}` in {path} is {ty}, and not floats");
    if ty.shape != shape {
        return Err(error!(Format, "`{name}` in {path} is {ty}")
            .detail(format_args!("the configuration calls for {shape:?}"))
            .help("use the configuration that was saved with these weights"));
    }
    Ok(())
}
