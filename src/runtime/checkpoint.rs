//! A store's variables in a file: all of them as a checkpoint, or only a model's weights.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;

use super::Store;
use super::ledger::{LEDGER_KEY, LEDGER_TABLE};
use crate::array::{Array, ArrayFile, TensorType, write_with_checksums};
use crate::error::{Result, ensure, error};
use crate::graph::Variable;

/// The metadata key whose value is a checkpoint's version.
const VERSION_KEY: &str = "pergrad.checkpoint";

/// Raise it whenever an older reader would misread a new file, and keep reading the older versions.
const VERSION: u32 = 2;

/// Version 2 changed only what private training saves, so any other store still writes this.
const PLAIN_VERSION: u32 = 1;

/// How many names an error lists.
const LISTED_NAMES: usize = 5;

type Rename<'a> = dyn Fn(&str) -> String + 'a;

/// How [`Store::load_weights`] pairs a file's arrays with a store's weights.
///
/// By default the two must have exactly the same names.
#[derive(Default)]
#[must_use]
pub struct WeightOptions<'a> {
    allow_missing: bool,
    allow_surplus: bool,
    forget_privacy: bool,
    rename: Option<Box<Rename<'a>>>,
}

impl<'a> WeightOptions<'a> {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether a weight that the file lacks is left as it is.
    pub fn allow_missing(self, allow_missing: bool) -> Self {
        Self { allow_missing, ..self }
    }

    /// Whether an array that the store has no weight for is skipped.
    pub fn allow_surplus(self, allow_surplus: bool) -> Self {
        Self { allow_surplus, ..self }
    }

    /// Whether the file's record of [private steps](crate::privacy) is left out of the store's.
    /// That is right only if nobody in the data of those steps is in the data of later ones.
    pub fn forget_privacy(self, forget_privacy: bool) -> Self {
        Self { forget_privacy, ..self }
    }

    /// Maps each name in the file to the store's name for it.
    pub fn rename(self, rename: impl Fn(&str) -> String + 'a) -> Self {
        Self { rename: Some(Box::new(rename)), ..self }
    }
}

impl Store {
    /// Writes every variable, optimiser and random state included, to a safetensors file.
    ///
    /// The file gets its name only once it is whole, so a failure leaves any earlier file as it was.
    /// The host holds one variable at a time.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let is_private = self.has_ledger_table() || self.ledger.to_text().is_some();
        let version = if is_private { VERSION } else { PLAIN_VERSION };
        let is_saved = |variable| !self.is_scratch(variable);
        self.write(path.as_ref(), is_saved, (VERSION_KEY, &version.to_string()))
    }

    /// Restores every variable from a file that [`save`](Self::save) wrote, on any device.
    ///
    /// Build the same model and optimiser first: names, types and shapes must match exactly. All that
    /// is checked before anything changes, so a truncated, damaged or mismatched file leaves the store
    /// as it was. Programs need no recompiling afterwards.
    ///
    /// The record of [private steps](crate::privacy) gains those of the file, and loses none.
    ///
    /// ```
    /// # use pergrad::{Device, Store};
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("checkpoint.safetensors");
    /// let mut store = Store::new(Device::Cpu)?;
    /// store.variable("w", 3.0f32)?;
    /// store.save(&path)?;
    ///
    /// let mut resumed = Store::new(Device::Cpu)?;
    /// let w = resumed.variable("w", 0.0f32)?;
    /// resumed.load(&path)?;
    /// assert_eq!(resumed.get(w)?.item::<f32>()?, 3.0);
    /// # Ok::<(), pergrad::Error>(())
    /// ```
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        const HELP: &str = "build the model and optimiser that saved it, or use `load_weights`";
        let file = ArrayFile::open(path.as_ref())?;
        if version(&file)?.is_none() {
            return Err(error!(Format, "{} is not a pergrad checkpoint", file.path().display())
                .help("for plain weights, such as a PyTorch `state_dict`, use `load_weights`"));
        }
        let mut pairing = self.pair(&file, |variable| !self.is_scratch(variable), str::to_owned)?;
        // Version 1 saved scratch too.
        pairing.surplus.retain(|name| self.find(name).is_none());
        pairing.missing.retain(|name| !self.master_copies.contains(name));
        refuse(&file, Unpaired::Missing, &pairing.missing, HELP)?;
        refuse(&file, Unpaired::Surplus, &pairing.surplus, HELP)?;
        self.check_types(&file, &pairing.pairs, false)?;
        self.copy_in(&file, &pairing.pairs, false)
    }

    /// Writes the weights to a safetensors file that PyTorch can load as a `state_dict`.
    ///
    /// The weights are all the variables but the state of optimisers and of random ops. The record of
    /// [private steps](crate::privacy) goes with them, in the metadata.
    pub fn save_weights(&self, path: impl AsRef<Path>) -> Result<()> {
        self.write(path.as_ref(), |variable| self.is_weight(variable), ("format", "pt"))
    }

    /// As [`save_weights`](Self::save_weights), for these variables alone.
    pub fn save_variables(&self, path: impl AsRef<Path>, variables: &[Variable]) -> Result<()> {
        for &variable in variables {
            self.ty(variable)?;
        }
        self.write(path.as_ref(), |variable| variables.contains(&variable), ("format", "pt"))
    }

    /// Sets weights from any safetensors file, such as a PyTorch `state_dict`, and returns those set.
    ///
    /// Floats are cast to each weight's type. The state of optimisers and of random ops is never set.
    /// As with [`load`](Self::load), a file that is refused leaves the store as it was.
    pub fn load_weights(
        &mut self,
        path: impl AsRef<Path>,
        options: WeightOptions<'_>,
    ) -> Result<Vec<Variable>> {
        let file = ArrayFile::open(path.as_ref())?;
        version(&file)?;
        let rename = options.rename.as_deref().unwrap_or(&str::to_owned);
        let pairing = self.pair(&file, |variable| self.is_weight(variable), rename)?;
        if pairing.pairs.is_empty() && !pairing.missing.is_empty() {
            return Err(error!(
                Format,
                "{} has none of the store's weights",
                file.path().display()
            )
            .detail(format_args!("the store has {}", list(&pairing.missing)))
            .detail(format_args!("the file has  {}", list(&pairing.surplus)))
            .help("if only the names differ, map them with `WeightOptions::rename`"));
        }
        if !options.allow_missing {
            let help = "to keep their present values, use `WeightOptions::allow_missing`";
            refuse(&file, Unpaired::Missing, &pairing.missing, help)?;
        }
        if !options.allow_surplus {
            let help = "to skip them, use `WeightOptions::allow_surplus`";
            refuse(&file, Unpaired::Surplus, &pairing.surplus, help)?;
        }
        self.check_types(&file, &pairing.pairs, true)?;
        self.copy_in(&file, &pairing.pairs, options.forget_privacy)?;
        Ok(pairing.pairs.into_iter().map(|(variable, _)| variable).collect())
    }

    fn write(
        &self,
        path: &Path,
        wanted: impl Fn(Variable) -> bool,
        kind: (&str, &str),
    ) -> Result<()> {
        let variables = self.variables.iter().filter(|&(variable, _)| wanted(variable));
        let entries = variables.map(|(variable, info)| (info.name.as_str(), &info.ty, variable));
        self.write_entries(path, &Vec::from_iter(entries), kind, |variable| self.get(variable))
    }

    /// Writes the arrays that `fetch` gives, with their checksums and the record of private steps.
    pub(crate) fn write_entries<Handle: Copy>(
        &self,
        path: &Path,
        entries: &[(&str, &TensorType, Handle)],
        kind: (&str, &str),
        fetch: impl Fn(Handle) -> Result<Array>,
    ) -> Result<()> {
        let mut metadata = vec![kind];
        let ledger = self.ledger.to_text();
        if let Some(ledger) = &ledger {
            metadata.push((LEDGER_KEY, ledger));
        }
        write_with_checksums(path, entries.iter().copied(), &metadata, fetch)
    }

    fn pair(
        &self,
        file: &ArrayFile<'_>,
        wanted: impl Fn(Variable) -> bool,
        rename: impl Fn(&str) -> String,
    ) -> Result<Pairing> {
        let (mut sources, mut pairing) = (HashMap::new(), Pairing::default());
        for stored in file.names() {
            let name = rename(&stored);
            let Some(variable) = self.find(&name).filter(|&variable| wanted(variable)) else {
                pairing.surplus.push(name);
                continue;
            };
            if let Some(other) = sources.insert(variable, stored.clone()) {
                return Err(error!(
                    InvalidArgument,
                    "`{other}` and `{stored}` are both renamed to `{name}`"
                ));
            }
        }
        for (variable, info) in self.variables.iter().filter(|&(variable, _)| wanted(variable)) {
            match sources.remove(&variable) {
                Some(stored) => pairing.pairs.push((variable, stored)),
                None => pairing.missing.push(info.name.clone()),
            }
        }
        Ok(pairing)
    }

    fn check_types(&self, file: &ArrayFile<'_>, pairs: &[Pair], cast_floats: bool) -> Result<()> {
        for (variable, stored) in pairs {
            let own = self.variables.get(*variable)?;
            let other = file.ty(stored)?;
            let floats = own.ty.dtype.is_float() && other.dtype.is_float();
            let casts = (cast_floats && floats) || self.converts_from(*variable, &other);
            if own.ty.shape != other.shape || (own.ty.dtype != other.dtype && !casts) {
                let name = &own.name;
                let ty = &own.ty;
                let path = file.path().display();
                return Err(error!(Format, "`{name}` is {ty} in the store, but {other} in {path}")
                    .help("build the model with the sizes and types that it was saved with"));
            }
        }
        Ok(())
    }

    /// Holds one array at a time. Only a failing disk or device can stop it part of the way.
    fn copy_in(
        &mut self,
        file: &ArrayFile<'_>,
        pairs: &[Pair],
        forget_privacy: bool,
    ) -> Result<()> {
        for (_, stored) in pairs.iter().filter(|(_, stored)| file.has_checksum(stored)) {
            file.read_verified(stored)?;
        }
        // The record comes first, so that no failure leaves a weight whose steps are not on it.
        if !forget_privacy {
            self.record_steps_of(file)?;
        }
        for (variable, stored) in pairs.iter().filter(|(_, stored)| stored != LEDGER_TABLE) {
            let mut dtype = self.dtype(*variable)?;
            if self.narrow.contains_key(variable) && file.ty(stored)?.dtype != dtype {
                dtype = self.parameter_dtype();
            }
            let copied = file.read(stored).and_then(|array| {
                self.set(*variable, if array.dtype() == dtype { array } else { array.cast(dtype) })
            });
            copied.map_err(|error| {
                error.detail(format_args!("while loading `{stored}`: the store is partly loaded"))
            })?;
        }
        Ok(())
    }
}

/// A variable, and the file's name for it.
type Pair = (Variable, String);

#[derive(Default)]
struct Pairing {
    /// In the store's order.
    pairs: Vec<Pair>,
    /// The names that only the store has.
    missing: Vec<String>,
    /// The names that only the file has.
    surplus: Vec<String>,
}

#[derive(Clone, Copy)]
enum Unpaired {
    Missing,
    Surplus,
}

/// Fails if there are any `names`.
fn refuse(file: &ArrayFile<'_>, side: Unpaired, names: &[String], help: &str) -> Result<()> {
    if names.is_empty() {
        return Ok(());
    }
    let path = file.path().display();
    let listed = list(names);
    let error = match side {
        Unpaired::Missing => error!(Format, "{path} lacks {listed}"),
        Unpaired::Surplus => error!(Format, "the store has no place for {listed} from {path}"),
    };
    Err(error.help(help))
}

fn list(names: &[String]) -> String {
    if names.is_empty() {
        return "nothing".to_owned();
    }
    let first: Vec<_> = names.iter().take(LISTED_NAMES).map(|name| format!("`{name}`")).collect();
    match names.len() - first.len() {
        0 => first.join(", "),
        rest => format!("{} and {rest} more", first.join(", ")),
    }
}

/// `None` unless the file is a checkpoint. Fails if it is one that this code cannot read.
fn version(file: &ArrayFile<'_>) -> Result<Option<u32>> {
    let Some(text) = file.metadata(VERSION_KEY) else { return Ok(None) };
    let path = file.path().display();
    let version = text.parse().unwrap_or(0);
    ensure!(version > 0, Format, "{path} is damaged: its checkpoint version is {text:?}");
    if version > VERSION {
        let error = error!(Format, "{path} is a checkpoint of version {version}");
        return Err(error.help(format_args!("upgrade pergrad: this one reads up to {VERSION}")));
    }
    Ok(Some(version))
}

impl fmt::Debug for WeightOptions<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WeightOptions")
            .field("allow_missing", &self.allow_missing)
            .field("allow_surplus", &self.allow_surplus)
            .field("forget_privacy", &self.forget_privacy)
            .finish_non_exhaustive()
    }
}
