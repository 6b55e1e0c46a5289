//! Joins the files of shards into the file that one job would have written.

use std::path::Path;

use super::file::Gradients;
use super::layout::{Contents, IDS, Layout, SHARD_KEYS, TOKENS, dtype_of};
use super::non_finite::NonFinite;
use super::pending::Pending;
use super::writer::Writer;
use super::{Output, OutputKind, Shard, Summary};
use crate::error::{Result, ensure, error};

/// How many bytes are copied at a time.
const CHUNK: usize = 16 << 20;

/// Joins the files that [`Request::shard`](super::Request::shard) gave, in any order.
///
/// Rows come in dataset order, sums are summed, and means are weighted by their numbers of examples.
/// A shard that is missing, repeated, damaged or from another job is refused.
pub fn merge(shards: &[impl AsRef<Path>], output: impl AsRef<Path>) -> Result<Summary> {
    let mut pending = Pending::claim(output.as_ref(), OutputKind::Gradients)?;
    for shard in shards {
        Gradients::expect_finished(shard.as_ref())?;
    }
    pending.watch(shards)?;
    join(&in_order(shards)?, &pending).map_err(|error| pending.explain(error))
}

/// Opens the shards one at a time, as there may be more than a process may have files open.
fn join(paths: &[&Path], pending: &Pending) -> Result<Summary> {
    let first = Gradients::open_header(paths[0])?;
    let examples = examples(&first)?;
    let mut contents = contents(&first, examples)?;
    for path in paths {
        if !Gradients::open_header(path)?.arrays.has(TOKENS) {
            contents = without_tokens(contents);
        }
    }
    let layout = Layout::new(contents.clone(), &first.settings.without(&SHARD_KEYS))?;
    let mut writer = Writer::new(pending, pending.create(layout.len())?, layout)?;

    let mut totals: Vec<Vec<f64>> = vec![Vec::new(); contents.len()];
    let mut non_finite = NonFinite::default();
    let mut first_row = 0;
    for path in paths {
        let shard = Gradients::open(path)?;
        for (tensor, (name, _)) in contents.iter().enumerate() {
            match Output::total_named(name) {
                Some(output) => add_total(&shard, name, output, &mut totals[tensor])?,
                None => copy_rows(&shard, name, &mut writer, first_row)?,
            }
        }
        non_finite.add(&shard.non_finite);
        first_row += shard.rows;
    }
    for (tensor, total) in totals.into_iter().enumerate() {
        let is_mean = Output::total_named(&contents[tensor].0) == Some(Output::SecondMoment);
        let divisor = if is_mean { examples.saturating_sub(non_finite.count).max(1) } else { 1 };
        writer.write_each(tensor, total.into_iter().map(|sum| (sum / divisor as f64) as f32))?;
    }
    writer.finish(&non_finite)?;
    Ok(Summary::new(examples, 0, non_finite))
}

fn add_total(
    shard: &Gradients<'_>,
    name: &str,
    output: Output,
    total: &mut Vec<f64>,
) -> Result<()> {
    let counted = shard.rows.saturating_sub(shard.non_finite.count);
    let weight = if output == Output::SecondMoment { counted as f64 } else { 1.0 };
    let part = shard.arrays.read(name)?;
    total.resize(part.len(), 0.0);
    for (total, &part) in total.iter_mut().zip(part.as_slice::<f32>()?) {
        *total += weight * f64::from(part);
    }
    Ok(())
}

fn copy_rows(
    shard: &Gradients<'_>,
    name: &str,
    writer: &mut Writer<'_>,
    first_row: usize,
) -> Result<()> {
    let tensor = writer.find(name).expect("it is in the file");
    let row_bytes = writer.shape(tensor)[1..].iter().product::<usize>() * dtype_of(name).size();
    let step = (CHUNK / row_bytes.max(1)).max(1);
    for row in (0..shard.rows).step_by(step) {
        let rows = shard.arrays.read_rows(name, row..shard.rows.min(row + step))?;
        writer.write_bytes(tensor, (first_row + row) * row_bytes, rows.bytes())?;
    }
    Ok(())
}

/// Shards of format 1 have no counts of tokens, and still merge with those that do.
fn without_tokens(mut contents: Contents) -> Contents {
    contents.retain(|(name, _)| name != TOKENS);
    contents
}

/// The paths by their shards' numbers, once it is sure that they make one whole.
fn in_order(paths: &[impl AsRef<Path>]) -> Result<Vec<&Path>> {
    ensure!(!paths.is_empty(), InvalidArgument, "there are no shards to merge");
    let first = Gradients::open_header(paths[0].as_ref())?;
    let count = shard_of(&first)?.count;
    let examples = examples(&first)?;
    let settings = first.settings.without(&SHARD_KEYS);
    let expected = without_tokens(contents(&first, examples)?);
    let mut found = Vec::new();
    for path in paths.iter().map(AsRef::as_ref) {
        let file = Gradients::open_header(path)?;
        let shard = shard_of(&file)?;
        file.settings.expect_same_job(&settings, (shard, count), [path, paths[0].as_ref()])?;
        let is_whole = file.rows == shard.range(examples).len()
            && without_tokens(contents(&file, examples)?) == expected;
        ensure!(
            is_whole,
            Format,
            "{} is damaged: it does not hold what its settings say",
            path.display()
        );
        found.push((shard.index, path));
    }
    Shard::in_order(found, count)
}

fn shard_of(file: &Gradients<'_>) -> Result<Shard> {
    file.settings.shard().ok_or_else(|| {
        error!(InvalidArgument, "{} is not a shard", file.arrays.path().display())
            .help("only files that were extracted with --shard can be merged")
    })
}

/// The number of examples in all the shards.
fn examples(file: &Gradients<'_>) -> Result<usize> {
    let examples = file.settings.get("examples").and_then(|text| text.parse().ok());
    examples.ok_or_else(|| {
        error!(Format, "{} does not say how many examples there are", file.arrays.path().display())
    })
}

/// The tensors of `shard`, as they will be with all `examples`.
fn contents(shard: &Gradients<'_>, examples: usize) -> Result<Contents> {
    let mut names = shard.arrays.names();
    // An empty shard's tensors all begin at one byte, so have no order of their own.
    names.sort_by_key(|name| (name == IDS, name.clone()));
    let whole = |name: String| {
        let mut ty = shard.arrays.ty(&name)?;
        let path = shard.arrays.path().display();
        let has_rows = Output::has_own_rows(&name);
        // A later release's tensor could be of either kind, whatever its shape.
        if !has_rows && Output::total_named(&name).is_none() {
            return Err(error!(Format, "it is not known how to merge `{name}` in {path}")
                .help("merge with the release of pergrad that extracted it"));
        }
        ensure!(
            ty.dtype == dtype_of(&name) && (!has_rows || ty.shape.first() == Some(&shard.rows)),
            Format,
            "`{name}` in {path} is {ty}, which cannot be merged"
        );
        if has_rows {
            ty.shape[0] = examples;
        }
        Ok((name, ty.shape))
    };
    names.into_iter().map(whole).collect()
}
