//! The file of gradients: safetensors, with the format's version and the settings in its metadata.

use std::fmt;
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::Path;

use super::Shard;
use super::pending::Pending;
use super::settings::{DESCRIPTIVE, Settings};
use crate::array::{Array, ArrayFile, DType, TensorType, header};
use crate::error::{Result, ensure, error};

const FORMAT: (&str, &str) = ("pergrad.format", "gradients");
const VERSION_KEY: &str = "pergrad.format_version";
const VERSION: u32 = 1;

/// The settings in which the shards of one job differ.
pub(super) const SHARD_KEYS: [&str; 2] = ["shard", "first_example"];
const NON_FINITE_KEYS: [&str; 2] = ["non_finite_count", "non_finite"];

/// The examples whose loss or gradient is not finite, which sums and means leave out.
#[derive(Clone, Debug, Default)]
pub(crate) struct NonFinite {
    pub count: usize,
    /// The lowest of their indices, in order.
    pub listed: Vec<usize>,
}

impl NonFinite {
    const MAX_LISTED: usize = 100;

    pub fn of(examples: Vec<usize>) -> Self {
        let mut this = Self::default();
        this.add(&Self { count: examples.len(), listed: examples });
        this
    }

    pub fn add(&mut self, other: &Self) {
        self.count = self.count.saturating_add(other.count);
        self.listed.extend(&other.listed);
        self.listed.sort_unstable();
        self.listed.truncate(Self::MAX_LISTED);
    }

    /// Whether more could be found and not be listed.
    pub fn is_full(&self) -> bool {
        self.count >= Self::MAX_LISTED
    }

    pub fn record(&self, settings: &mut Settings) {
        settings.set(NON_FINITE_KEYS[0], self.count);
        settings.set(NON_FINITE_KEYS[1], serde_json::json!(self.listed));
    }

    /// Moves what [`record`](Self::record) wrote out of `settings`.
    pub fn take(settings: &mut Settings) -> Self {
        let [count, listed] = NON_FINITE_KEYS.map(|key| settings.0.remove(key).unwrap_or_default());
        Self {
            count: count.parse().unwrap_or(0),
            listed: serde_json::from_str(&listed).unwrap_or_default(),
        }
    }
}

impl fmt::Display for NonFinite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.count.saturating_sub(self.listed.len()) {
            0 => write!(f, "{:?}", self.listed),
            more => write!(f, "{:?} and {more} more", self.listed),
        }
    }
}

/// A finished file of gradients, open for reading.
pub(crate) struct Gradients<'a> {
    pub arrays: ArrayFile<'a>,
    pub settings: Settings,
    pub non_finite: NonFinite,
    /// The number of examples in the file.
    pub rows: usize,
}

impl<'a> Gradients<'a> {
    /// `None` for a file that does not say that it holds gradients, or that cannot be read at all.
    pub fn open_if_one(path: &'a Path) -> Result<Option<Self>> {
        let says_so = |arrays: ArrayFile<'_>| arrays.metadata(FORMAT.0) == Some(FORMAT.1);
        (path.is_file() && ArrayFile::open(path).is_ok_and(says_so))
            .then(|| Self::open(path))
            .transpose()
    }

    pub fn open(path: &'a Path) -> Result<Self> {
        let name = path.display();
        let foreign = || {
            error!(Format, "{name} is not a file of gradients")
                .help("`pergrad extract` and `pergrad demo` write those")
        };
        if !path.exists() && Pending::has_progress(path) {
            return Err(error!(Io, "{name} is not finished")
                .help("wait for its job; if that has stopped, repeat it with --resume"));
        }
        let mut start = [0; 9];
        // The header of a safetensors file is a JSON object, after its length.
        if File::open(path).and_then(|mut it| it.read_exact(&mut start)).is_ok() && start[8] != b'{'
        {
            return Err(foreign());
        }
        let arrays = ArrayFile::open(path)?;
        let version = arrays.metadata(VERSION_KEY).and_then(|text| text.parse::<u32>().ok());
        let version = version.filter(|_| arrays.metadata(FORMAT.0) == Some(FORMAT.1));
        if let newer @ (0 | 2..) = version.ok_or_else(foreign)? {
            return Err(error!(Format, "{name} has format version {newer}, and this is {VERSION}")
                .help("upgrade pergrad"));
        }
        let losses = arrays.names().iter().any(|name| name == "loss").then(|| arrays.ty("loss"));
        let [rows] = losses.ok_or_else(foreign)??.shape[..] else { return Err(foreign()) };
        let mut settings = Settings(arrays.all_metadata()).without(&[FORMAT.0, VERSION_KEY]);
        Ok(Self { non_finite: NonFinite::take(&mut settings), arrays, settings, rows })
    }
}

/// The name and shape of each tensor of a file. All are `f32`.
pub(super) type Contents = Vec<(String, Vec<usize>)>;

/// A file of gradients that is filled in any order. Its header comes last, so that until then it is
/// no safetensors file at all.
pub(super) struct Writer<'a> {
    pending: &'a Pending,
    file: File,
    layout: Layout,
}

pub(super) struct Layout {
    tensors: Vec<(String, TensorType)>,
    settings: Settings,
    /// Where each tensor begins, and then where the file ends.
    offsets: Vec<u64>,
}

impl Layout {
    pub fn new(contents: Contents, settings: &Settings) -> Result<Self> {
        let typed = |(name, shape)| Ok((name, TensorType::new(DType::F32, shape).checked()?));
        let tensors = contents.into_iter().map(typed).collect::<Result<Vec<_>>>()?;
        let mut layout = Self { tensors, settings: settings.clone(), offsets: Vec::new() };
        layout.settings.set(FORMAT.0, FORMAT.1);
        layout.settings.set(VERSION_KEY, VERSION);

        let longest =
            NonFinite { count: usize::MAX, listed: vec![usize::MAX; NonFinite::MAX_LISTED] };
        let mut end = layout.header(&longest)?.len() as u64;
        layout.offsets.push(end);
        for (_, ty) in &layout.tensors {
            end += ty.bytes() as u64;
            layout.offsets.push(end);
        }
        Ok(layout)
    }

    fn header(&self, non_finite: &NonFinite) -> Result<Vec<u8>> {
        let mut settings = self.settings.clone();
        non_finite.record(&mut settings);
        header(self.tensors.iter().map(|(name, ty)| (name.as_str(), ty)), &settings.pairs())
    }

    pub fn len(&self) -> u64 {
        self.offsets[self.tensors.len()]
    }
}

impl<'a> Writer<'a> {
    pub fn create(pending: &'a Pending, layout: Layout) -> Result<Self> {
        spare_other_shard(pending.name(), &layout.settings)?;
        Ok(Self { file: pending.create(layout.len())?, pending, layout })
    }

    /// Carries on in the unfinished `file` of an earlier job.
    pub fn resume(pending: &'a Pending, file: File, layout: Layout) -> Result<Self> {
        let len = file.metadata().map_err(|cause| pending.failed(&cause))?.len();
        ensure!(
            len == layout.len(),
            Format,
            "the unfinished {} is damaged: run without --resume to start again",
            pending.name().display()
        );
        Ok(Self { pending, file, layout })
    }

    /// The position of a tensor among the contents.
    pub fn find(&self, name: &str) -> Option<usize> {
        self.layout.tensors.iter().position(|(own, _)| own == name)
    }

    /// Writes `values` into a tensor, from the element at `start` on.
    pub fn write(&mut self, tensor: usize, start: usize, values: &[f32]) -> Result<()> {
        self.at(tensor, start, |file| file.write_all(bytemuck::cast_slice(values)))
    }

    /// Writes the whole of a tensor, with no room for more than a little of it at a time.
    pub fn write_each(&mut self, tensor: usize, values: impl Iterator<Item = f32>) -> Result<()> {
        self.at(tensor, 0, |file| {
            let mut file = BufWriter::with_capacity(1 << 20, file);
            values.into_iter().try_for_each(|value| file.write_all(&value.to_le_bytes()))?;
            file.flush()
        })
    }

    pub fn read(&mut self, tensor: usize, start: usize, values: &mut [f32]) -> Result<()> {
        self.at(tensor, start, |file| file.read_exact(bytemuck::cast_slice_mut(values)))
    }

    /// Writes each row of `values` to the row of the tensor that `rows` gives for it.
    pub fn write_rows(&mut self, tensor: usize, rows: &[usize], values: &Array) -> Result<()> {
        let (mut rest, width) = (values.as_slice::<f32>()?, values.len() / rows.len());
        for run in rows.chunk_by(|&row, &next| row + 1 == next) {
            let values = rest.split_off(..run.len() * width).expect("there is a row for each");
            self.write(tensor, run[0] * width, values)?;
        }
        Ok(())
    }

    /// Waits until all that was written would survive a power cut.
    pub fn sync(&self) -> Result<()> {
        self.file.sync_data().map_err(|cause| self.pending.failed(&cause))
    }

    pub fn finish(mut self, non_finite: &NonFinite) -> Result<()> {
        let (mut header, len) = (self.layout.header(non_finite)?, self.layout.offsets[0]);
        header.resize(len as usize, b' ');
        header[..8].copy_from_slice(&(len - 8).to_le_bytes());
        let written = self.file.rewind().and_then(|()| self.file.write_all(&header));
        written.map_err(|cause| self.pending.failed(&cause))?;
        self.pending.publish(&self.file)
    }

    fn at(
        &mut self,
        tensor: usize,
        element: usize,
        access: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> Result<()> {
        let position = self.layout.offsets[tensor] + (element * size_of::<f32>()) as u64;
        let outcome =
            self.file.seek(SeekFrom::Start(position)).and_then(|_| access(&mut self.file));
        outcome.map_err(|cause| self.pending.failed(&cause))
    }
}

/// Shards that are all given one name would each replace the one before, and only the merge would tell.
fn spare_other_shard(path: &Path, own: &Settings) -> Result<()> {
    let shard_of = |settings: &Settings| settings.get("shard")?.parse::<Shard>().ok();
    let Some(shard) = shard_of(own) else { return Ok(()) };
    let Ok(Some(Gradients { settings, .. })) = Gradients::open_if_one(path) else { return Ok(()) };
    let shared = |all: &Settings| {
        all.without(&SHARD_KEYS).without(&DESCRIPTIVE).without(&[FORMAT.0, VERSION_KEY])
    };
    match shard_of(&settings).filter(|other| other.count == shard.count && *other != shard) {
        Some(other) if shared(&settings) == shared(own) => {
            let advice = shard.file_name(path);
            Err(error!(InvalidArgument, "{} holds shard {other} of this job", path.display())
                .help(format_args!("give each shard its own -o, such as {}", advice.display())))
        }
        _ => Ok(()),
    }
}
