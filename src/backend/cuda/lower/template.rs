//! Instantiates the hand-written kernels in `kernels/`.

use std::fmt::Write;

use super::{Argument, Grid, Lowering};
use crate::array::DType;
use crate::backend::cuda::source::{self, File, Source, c_type, files};
use crate::error::Result;
use crate::primitive::Window;

/// `THREADS` in every hand-written kernel.
pub(super) const THREADS: usize = 256;

/// A kernel named after its file, and the definitions that the file expects before it.
pub(super) struct Template {
    definitions: String,
    files: Vec<File>,
    threads: usize,
}

impl Template {
    /// Defines `T` as `dtype`, `Wide` as its widened type, and an `Index` that holds `reach`.
    pub fn new(file: File, dtype: DType, reach: usize) -> Self {
        let definitions = source::index_types(source::is_wide(reach));
        let template = Self { definitions, files: vec![file], threads: THREADS };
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

    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Launches at least `threads` threads in all.
    pub fn launch(self, lowering: &mut Lowering, threads: usize, with: &[Argument]) -> Result<()> {
        let entry = self.files[self.files.len() - 1].name;
        let code = format!("{}constexpr int THREADS = {};\n", self.definitions, self.threads);
        let blocks = threads.div_ceil(self.threads);
        let grid = Grid { blocks, threads: self.threads, shared_bytes: 0 };
        lowering.launch(Source::new(entry, code, &self.files), grid, with.to_vec())
    }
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
        let volume = |extent: fn(&Window) -> usize| windows.iter().map(extent).product();
        let reach = |w: &Window| w.input + w.padding + w.output * w.stride + w.taps * w.dilation;
        Self {
            input: volume(|window| window.input),
            output: volume(|window| window.output),
            taps: volume(|window| window.taps),
            reach: windows.iter().map(reach).sum(),
        }
    }

    /// What an `Index` must hold to address this many planes.
    pub fn reach_over(self, planes: usize) -> usize {
        self.reach.max(planes * self.input.max(self.output))
    }
}
