//! Instantiates the hand-written kernels in `kernels/`.

use std::fmt::Write;

use crate::array::DType;
use crate::backend::cuda::commands::{Argument, Grid};
use crate::backend::cuda::limits::WARP;
use crate::backend::cuda::lowering::Lowering;
use crate::backend::cuda::source::{self, File, Source, c_type, files};
use crate::error::Result;
use crate::primitive::{Window, volumes};

/// `THREADS` in a hand-written kernel, unless it is given another number.
pub(super) const THREADS: usize = 256;
/// The most that a block of `planes.cu` may have of threads, and of planes in shared memory.
const MAX_STAGING_THREADS: usize = 1024;
const MAX_STAGED_BYTES: usize = 32 << 10;

/// A kernel named after its file, and the definitions that the file expects before it.
pub(super) struct Template {
    definitions: String,
    files: Vec<File>,
    threads: usize,
    shared_bytes: usize,
}

impl Template {
    /// Defines `T` as `dtype`, `Wide` as its widened type, and an `Index` that holds `reach`.
    pub fn new(file: File, dtype: DType, reach: usize) -> Self {
        let definitions = source::index_types(source::is_wide(reach));
        let template = Self { definitions, files: vec![file], threads: THREADS, shared_bytes: 0 };
        template.alias("T", dtype).alias("Wide", dtype.widened())
    }

    pub fn alias(mut self, name: &str, dtype: DType) -> Self {
        let _ = writeln!(self.definitions, "using {name} = {};", c_type(dtype));
        self
    }

    /// Only what does not change with the batch size should be a constant.
    pub fn constant(mut self, name: &str, value: usize) -> Self {
        let _ = writeln!(self.definitions, "constexpr Index {name} = {value};");
        self
    }

    /// Defines the geometry that `window.cu` works from, and includes that file.
    pub fn windows(mut self, windows: &[Window; Window::MAX_AXES]) -> Self {
        for (name, window) in ["Depth", "Height", "Width"].iter().zip(windows) {
            let Window { input, output, taps, stride, dilation, padding } = window;
            let _ = writeln!(
                self.definitions,
                "struct {name} {{ static constexpr Index input = {input}, output = {output}, \
                 taps = {taps}, stride = {stride}, dilation = {dilation}, padding = {padding}; }};"
            );
        }
        self.files.insert(0, files::WINDOW);
        self
    }

    /// Puts these files before the kernel's own.
    pub fn including(mut self, files: &[File]) -> Self {
        self.files.splice(..0, files.iter().copied());
        self
    }

    /// Gives each block this much dynamic shared memory, and defines `SHARED_BYTES`.
    pub fn shared_bytes(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }.constant("SHARED_BYTES", shared_bytes)
    }

    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Launches at least `threads` threads in all.
    pub fn launch(self, lowering: &mut Lowering, threads: usize, with: &[Argument]) -> Result<()> {
        let entry = self.files[self.files.len() - 1].name;
        let code = format!("{}constexpr int THREADS = {};\n", self.definitions, self.threads);
        let blocks = threads.div_ceil(self.threads);
        let grid = Grid { blocks, threads: self.threads, shared_bytes: self.shared_bytes };
        lowering.launch(Source::new(entry, code, &self.files), grid, with.to_vec())
    }

    /// Launches a kernel that stands on `planes.cu`, whose last parameter is the number of planes.
    pub fn launch_over_planes(
        mut self,
        lowering: &mut Lowering,
        Planes { count, bytes_read, results }: Planes,
        with: &[Argument],
    ) -> Result<()> {
        self.files.insert(0, files::PLANES);
        let arguments = [with, &[count.into()]].concat();
        let staged = (THREADS / results).max(1).min(MAX_STAGED_BYTES / bytes_read);
        // With fewer results, most of a block would be idle.
        if (THREADS / 2..=MAX_STAGING_THREADS).contains(&(staged * results)) {
            let threads = (staged * results).next_multiple_of(WARP);
            let all_threads = count.div_ceil(staged) * threads;
            self.constant("STAGED", staged).threads(threads).launch(
                lowering,
                all_threads,
                &arguments,
            )
        } else {
            self.constant("STAGED", 0).launch(lowering, count * results, &arguments)
        }
    }
}

/// The planes of a window kernel, with what it reads and computes for each.
pub(super) struct Planes {
    pub count: usize,
    pub bytes_read: usize,
    pub results: usize,
}

/// The sizes of a window over all its axes.
#[derive(Clone, Copy)]
pub(super) struct Volumes {
    pub input: usize,
    pub output: usize,
    pub taps: usize,
    /// A bound on any coordinate that the kernels form, inside the input or not.
    pub reach: usize,
}

impl Volumes {
    pub fn of(windows: &[Window; Window::MAX_AXES]) -> Self {
        let [input, output, taps] = volumes(windows);
        let reach = |w: &Window| w.input + w.padding + w.output * w.stride + w.taps * w.dilation;
        Self { input, output, taps, reach: windows.iter().map(reach).sum() }
    }

    /// What an `Index` must hold to address this many planes.
    pub fn reach_over(self, planes: usize) -> usize {
        self.reach.max(planes * self.input.max(self.output))
    }
}
