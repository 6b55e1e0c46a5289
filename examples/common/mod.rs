//! What the Fashion-MNIST examples share: their arguments, the files, and a progress bar.
//!
//! Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research, under the MIT licence.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use indicatif::{ProgressBar, ProgressStyle};
use pergrad::data::Dataset;
use pergrad::{Array, DType, Device, Program, Store, Tensor};

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Where Debian's `dataset-fashion-mnist` puts the files.
const DEBIAN_FOLDER: &str = "/usr/share/datasets/fashion-mnist";

/// Images `u8[N, 1, 28, 28]` and labels `u8[N]`.
pub struct FashionMnist {
    pub train: Dataset<2>,
    pub test: Dataset<2>,
}

/// Reads `[FOLDER] [--device DEVICE]` and the files, calls `job`, and reports any error.
pub fn run(job: impl FnOnce(Device, FashionMnist) -> Result) -> ExitCode {
    let outcome = arguments().and_then(|(folder, device)| {
        let data =
            FashionMnist { train: read_part(&folder, "train")?, test: read_part(&folder, "t10k")? };
        eprintln!("using {device} ({})", device.description()?);
        job(device, data)
    });
    outcome
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

pub fn progress_bar(len: usize, message: impl Into<String>) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} {eta}")?;
    Ok(ProgressBar::new(len as u64).with_style(style).with_message(message.into()))
}

/// The share of `data` whose label has the largest of the model's scores.
pub fn accuracy(
    store: &mut Store,
    data: &Dataset<2>,
    model: impl for<'g> Fn(Tensor<'g>) -> Tensor<'g> + Sync,
) -> Result<f64> {
    let mut count = Program::new(|_, [x, y]| [model(x).argmax(-1).eq(y.cast(DType::I64)).sum()]);
    let mut correct = 0;
    for batch in data.batches(250)? {
        correct += count.run(store, &batch)?[0].item::<i64>()?;
    }
    Ok(correct as f64 / data.len() as f64)
}

fn arguments() -> Result<(PathBuf, Device)> {
    let (mut folder, mut device) = (None, None);
    let mut words = std::env::args_os().skip(1);
    while let Some(word) = words.next() {
        match word.to_string_lossy().as_ref() {
            "--device" => {
                device = Some(words.next().unwrap_or_default().to_string_lossy().parse()?)
            }
            other if other.starts_with('-') || folder.is_some() => {
                return Err("the arguments are [FOLDER] [--device auto|cpu|cuda[:N]]".into());
            }
            _ => folder = Some(PathBuf::from(word)),
        }
    }
    Ok((folder.unwrap_or(DEBIAN_FOLDER.into()), device.unwrap_or_else(Device::auto)))
}

fn read_part(folder: &Path, part: &str) -> Result<Dataset<2>> {
    let images = read_idx(&folder.join(format!("{part}-images-idx3-ubyte")), 3)?;
    let labels = read_idx(&folder.join(format!("{part}-labels-idx1-ubyte")), 1)?;
    let count = images.shape()[0];
    Ok(Dataset::new([images.reshape(&[count, 1, 28, 28])?, labels])?)
}

/// Reads an IDX file of bytes, or its gzipped twin.
fn read_idx(path: &Path, rank: u8) -> Result<Array> {
    let bytes = std::fs::read(path).or_else(|_| {
        let mut bytes = Vec::new();
        let file = std::fs::File::open(path.with_extension("gz"))?;
        flate2::read::GzDecoder::new(file).read_to_end(&mut bytes).map(|_| bytes)
    });
    let name = path.display();
    let bytes = bytes.map_err(|cause| {
        format!(
            "cannot read {name}[.gz]: {cause}\nhelp: install Debian's `dataset-fashion-mnist`, \
             or name the folder that holds the four files"
        )
    })?;
    let (extents, values) = bytes
        .strip_prefix(&[0, 0, 8, rank])
        .and_then(|rest| rest.split_at_checked(4 * usize::from(rank)))
        .ok_or_else(|| format!("{name} is not an IDX file of bytes with {rank} axes"))?;
    let shape: Vec<_> =
        extents.as_chunks().0.iter().map(|&extent| u32::from_be_bytes(extent) as usize).collect();
    Array::new(&shape, values).map_err(|cause| format!("{name} is damaged: {cause}").into())
}
