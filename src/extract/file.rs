//! Opening a finished file of gradients, and making sure that it is whole.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::layout::{FORMAT, FORMAT_KEY, IDS, VERSION, VERSION_KEY};
use super::non_finite::NonFinite;
use super::pending::Pending;
use super::settings::Settings;
use super::{Output, checksums};
use crate::array::{ArrayFile, DType};
use crate::error::{Result, ensure, error};

/// A finished file of gradients, open for reading.
pub(crate) struct Gradients<'a> {
    pub arrays: ArrayFile<'a>,
    pub settings: Settings,
    pub non_finite: NonFinite,
    /// The number of examples in the file.
    pub rows: usize,
    version: u32,
}

impl<'a> Gradients<'a> {
    /// Reads the file through once, to see that none of it is damaged.
    pub fn open(path: &'a Path) -> Result<Self> {
        let this = Self::open_header(path)?;
        this.verify().map_err(|error| error.help("copy it again, or extract it again"))?;
        Ok(this)
    }

    /// As [`open`](Self::open), but `None` for a dataset or any other file that is sound.
    pub fn open_if_one(path: &'a Path) -> Result<Option<Self>> {
        let Some(start) = start_of(path) else { return Ok(None) };
        if !ArrayFile::begins_as_one(&start) {
            // No format that we read begins so, but a file that a crash cut short or emptied does.
            let is_safetensors = path.extension().is_some_and(|it| it == "safetensors");
            let is_blank = start.iter().all(|&byte| byte == 0);
            let is_stub = start.len() < START_BYTES && (is_safetensors || start.contains(&0));
            if is_blank || is_stub {
                let name = path.display();
                return Err(error!(
                    Format,
                    "{name} is damaged: it is truncated, or begins with zeros"
                )
                .help("copy it again, or make it again"));
            }
            return Ok(None);
        }
        if ArrayFile::open(path)?.metadata(FORMAT_KEY) != Some(FORMAT) {
            return Ok(None);
        }
        Self::open(path).map(Some)
    }

    /// For its settings and shapes alone, as its tensors are not checked.
    pub(super) fn open_header(path: &'a Path) -> Result<Self> {
        let name = path.display();
        let foreign = || {
            error!(Format, "{name} is not a file of gradients")
                .help("`pergrad extract` and `pergrad demo` write those")
        };
        Self::expect_finished(path)?;
        let start = start_of(path).unwrap_or_default();
        if start.len() == START_BYTES && !ArrayFile::begins_as_one(&start) {
            return Err(foreign());
        }
        let arrays = ArrayFile::open(path)?;
        if arrays.metadata(FORMAT_KEY) != Some(FORMAT) {
            return Err(foreign());
        }
        let version = arrays.metadata(VERSION_KEY).and_then(|text| text.parse::<u32>().ok());
        let version = version.ok_or_else(foreign)?;
        if !(1..=VERSION).contains(&version) {
            return Err(error!(
                Format,
                "{name} has format version {version}, and this is {VERSION}"
            )
            .help("upgrade pergrad"));
        }
        if !arrays.has("loss") {
            return Err(foreign());
        }
        let [rows] = arrays.ty("loss")?.shape[..] else { return Err(foreign()) };
        let mut settings = checksums::other_metadata(&arrays).without(&[FORMAT_KEY, VERSION_KEY]);
        Ok(Self { non_finite: NonFinite::take(&mut settings), arrays, settings, rows, version })
    }

    /// Fails if the file is missing because its job is still under way.
    pub fn expect_finished(path: &Path) -> Result<()> {
        if !path.exists() && Pending::has_progress(path) {
            return Err(error!(Io, "{} is not finished", path.display())
                .help("wait for its job; if that has stopped, repeat it with --resume"));
        }
        Ok(())
    }

    /// The id of the example in this row, if the data had ids.
    pub fn id(&self, row: usize) -> Result<Option<String>> {
        if !self.arrays.has(IDS) || self.arrays.ty(IDS)?.dtype != DType::U8 {
            return Ok(None);
        }
        let padded = self.arrays.read_rows(IDS, row..row + 1)?;
        Ok(Some(String::from_utf8_lossy(padded.bytes()).trim_end_matches('\0').to_owned()))
    }

    fn verify(&self) -> Result<()> {
        self.verify_rows()?;
        match self.version {
            1 => self.verify_last_row(),
            _ => checksums::verify(&self.arrays),
        }
    }

    fn verify_rows(&self) -> Result<()> {
        let path = self.arrays.path().display();
        let rows = self.rows;
        for name in self.arrays.names() {
            let (_, shape, _) = self.arrays.locate(&name);
            ensure!(
                !Output::has_own_rows(&name) || shape.first() == Some(&rows),
                Format,
                "{path} is damaged: `{name}` has the shape {shape:?}, but there are {rows} losses"
            );
        }
        let is_part = self.settings.get("first_example").is_some();
        if let Some(examples) = self.settings.get("examples") {
            ensure!(
                is_part || examples.parse() == Ok(rows),
                Format,
                "{path} is damaged: it has {rows} rows, and says that it has {examples} examples"
            );
        }
        Ok(())
    }

    /// With no checksums, a tail of zeros shows only where the outputs contradict each other.
    fn verify_last_row(&self) -> Result<()> {
        /// Below this, a gradient's square may round to zero.
        const CLEARLY_NOT_ZERO: f32 = 1e-15;

        let Some(last) = self.rows.checked_sub(1) else { return Ok(()) };
        let mut zero = None;
        let mut not_zero = None;
        for output in [Output::Norms, Output::ParamNorms, Output::Projection, Output::Grads] {
            let mut names = self.arrays.names();
            names.retain(|name| name.split('/').next() == Some(output.tensor_name()));
            let mut is_zero = !names.is_empty();
            for name in &names {
                let row = self.arrays.read_rows(name, last..self.rows)?.to_vec::<f32>();
                is_zero &= row.iter().all(|&value| value == 0.0);
                if row.iter().any(|value| value.abs() > CLEARLY_NOT_ZERO) {
                    not_zero = Some(output.tensor_name());
                }
            }
            if is_zero {
                zero = Some(output.tensor_name());
            }
        }
        if let (Some(zero), Some(not_zero)) = (zero, not_zero) {
            let path = self.arrays.path().display();
            return Err(error!(
                Format,
                "{path} is damaged: its last example is zero in `{zero}`, and not in `{not_zero}`"
            ));
        }
        Ok(())
    }
}

/// The length of a safetensors header, and the brace that opens it.
const START_BYTES: usize = 9;

/// The first bytes of a file. `None` for a folder, a pattern, or what cannot be read.
fn start_of(path: &Path) -> Option<Vec<u8>> {
    if !path.is_file() {
        return None;
    }
    let mut start = Vec::new();
    File::open(path).ok()?.take(START_BYTES as u64).read_to_end(&mut start).ok()?;
    Some(start)
}
