//! The file of `--save-factors` and `--factors`.

use std::collections::BTreeMap;
use std::path::Path;

use crate::array::replacement::{cannot_write, destination, folder_of};
use crate::array::{ArrayFile, DType, TensorType, write_with_checksums};
use crate::attribution::factors::Factors;
use crate::attribution::layout::{Layout, parameter_names};
use crate::attribution::record::path_beside as record_path;
use crate::attribution::work::Work;
use crate::error::{Result, ensure, error};
use crate::extract::{Settings, would_join};

const VERSION_KEY: &str = "pergrad.factors";
const VERSION: u32 = 1;
const LAYOUT: &str = "layout";

/// The settings that decide which function's curvature the factors are.
const BINDING: [&str; 6] =
    ["model_fingerprint", "parameters", "loss", "output", "class_axis", "normalize"];
const DATA: &str = "data_fingerprint";
/// These tell people where the file came from.
const DESCRIPTIVE: [&str; 5] = ["model", "data", DATA, "examples", "seed"];

/// Refuses a `--save-factors` that could not be written, or must not be, before any work is done.
pub(super) fn check_destination(work: &Work<'_>) -> Result<()> {
    let Some(path) = &work.scoring.save_factors else { return Ok(()) };
    let name = path.display();
    let file = destination(path);
    let mut sources = [&work.loaded.job.data].into_iter().chain(work.scoring.query_source());
    let pending = work.journal.pending();
    let record = record_path(pending.name());
    let mut others = work.loaded.objective.paths.iter().chain([&record]);
    let is_taken = pending.uses(&file)
        || others.any(|other| destination(other) == file)
        || sources.any(|source| would_join(&file, &source.path));
    if is_taken {
        return Err(error!(Io, "{name} is among the job's inputs, or is its output")
            .help("give --save-factors another name"));
    }
    let names_folder = path.to_string_lossy().ends_with(std::path::is_separator);
    if names_folder || file.exists() && !file.is_file() {
        return Err(error!(Io, "cannot write {name}: it is not a file")
            .help("give --save-factors the name of a file"));
    }
    tempfile::tempfile_in(folder_of(&file)).map_err(|cause| cannot_write(path, cause))?;
    Ok(())
}

pub(super) fn save(work: &Work<'_>, factors: &Factors, path: &Path) -> Result<()> {
    let mut metadata = work.settings.only(&[&BINDING[..], &DESCRIPTIVE].concat());
    metadata.set(VERSION_KEY, VERSION);
    metadata.set(LAYOUT, serde_json::json!(factors.layout));
    let mut arrays = Vec::new();
    for (name, shape) in factors.layout.arrays() {
        arrays.push((name, TensorType::new(DType::F32, shape)));
    }
    let entries = arrays.iter().map(|(name, ty)| (name.as_str(), ty, name));
    write_with_checksums(path, entries, &metadata.pairs(), |name| factors.read(name))
}

pub(super) fn open(work: &Work<'_>, path: &Path) -> Result<Factors> {
    let name = path.display();
    let file = ArrayFile::open(path)?;
    let metadata = Settings(file.all_metadata());
    let Some(version) = metadata.json::<u32>(VERSION_KEY) else {
        return Err(error!(Format, "{name} has no factors")
            .help("give --factors a file that --save-factors wrote"));
    };
    ensure!(
        version <= VERSION,
        Format,
        "{name} has format {version}, which a later pergrad wrote: upgrade to read it"
    );
    work.settings.only(&BINDING).expect_same(&metadata.only(&BINDING), || {
        error!(InvalidArgument, "the factors in {name} are not for this job").help(
            "repeat the flags that they were fitted with, or fit new ones with --save-factors",
        )
    })?;
    if metadata.get(DATA) != work.settings.get(DATA) {
        let data = metadata.get("data").unwrap_or_default();
        tracing::warn!("the factors in {name} were fitted on other data: {data:?}");
    }

    let damaged = |what: &str| {
        error!(Format, "{name} is damaged: {what}").help("copy it again, or fit new factors")
    };
    let mut elements = Vec::new();
    for &parameter in &work.loaded.objective.parameters {
        elements.push(work.loaded.store.ty(parameter)?.len());
    }
    let layout = metadata.json(LAYOUT).filter(|layout: &Layout| layout.fits(&elements));
    let mut layout = layout.ok_or_else(|| damaged("its layout does not fit the parameters"))?;
    layout.names = parameter_names(&work.loaded);
    let mut files = BTreeMap::new();
    for (array, shape) in layout.arrays() {
        let ty = TensorType::new(DType::F32, shape);
        if !file.has(&array) || file.ty(&array)? != ty || !file.has_checksum(&array) {
            return Err(damaged(&format!("it lacks `{array}`, of {ty}, with a checksum")));
        }
        if files.insert(array, path.to_owned()).is_some() {
            return Err(damaged("its layout has an array twice"));
        }
    }
    Ok(Factors { layout, files })
}
