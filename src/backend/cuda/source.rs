//! The text of a kernel, and how C spells types.

use super::api::{Nvrtc, Target};
use crate::array::DType;
use crate::primitive::UserKernel;

/// One of `kernels/*.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct File {
    pub name: &'static str,
    pub text: &'static str,
    /// A hash of the text.
    fingerprint: u64,
}

/// A constant for each of `kernels/*.cu`.
pub(super) mod files {
    use super::File;

    include!(concat!(env!("OUT_DIR"), "/kernels.rs"));
}

/// The files that every kernel of ours starts with.
pub(super) const PRELUDE: [File; 7] = [
    files::PRELUDE,
    files::PRELUDE_VECTORS,
    files::PRELUDE_TILES,
    files::PRELUDE_FUNCTIONS,
    files::PRELUDE_INDICES,
    files::PRELUDE_REDUCTIONS,
    files::PRELUDE_RUNNING_SUMS,
];

/// One kernel. Equal sources are compiled once.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Source {
    pub entry: String,
    /// Generated code, or the user's. It follows the prelude and precedes `files`.
    pub code: String,
    pub files: Vec<File>,
    /// The user's code gets no prelude, and NVRTC's default options.
    pub is_foreign: bool,
}

impl Source {
    pub fn new(entry: &str, code: String, files: &[File]) -> Self {
        Self { entry: entry.to_owned(), code, files: files.to_vec(), is_foreign: false }
    }

    pub fn foreign(kernel: &UserKernel) -> Self {
        Self { is_foreign: true, ..Self::new(&kernel.entry, kernel.source.clone(), &[]) }
    }

    pub fn text(&self) -> String {
        if self.is_foreign {
            return self.code.clone();
        }
        // The directives make NVRTC's messages and profilers name the right file and line.
        let part = |name: &str, text: &str| format!("#line 1 \"{name}.cu\"\n{text}\n");
        let mut text: String = PRELUDE.iter().map(|file| part(file.name, file.text)).collect();
        text += &part("generated", &self.code);
        text.extend(self.files.iter().map(|file| part(file.name, file.text)));
        text
    }

    pub fn options(&self, nvrtc: &Nvrtc, target: Target) -> Vec<String> {
        let mut options = vec![target.option(), "--std=c++17".to_owned()];
        if !self.is_foreign {
            // A value that two stages compute must have the same bits in both, and the compiler
            // could contract a multiply and an add in only one. Kernels call `fma` where it pays.
            options.push("--fmad=false".to_owned());
            if nvrtc.version >= (12, 4) {
                options.push("--minimal".to_owned());
            }
        }
        // NVRTC's own cache would duplicate ours, and a hit there has no log.
        if nvrtc.version >= (12, 9) {
            options.push("--no-cache".to_owned());
        }
        options
    }

    /// Everything that the compiled image depends on.
    pub fn cache_key(&self, nvrtc: &Nvrtc, target: Target) -> String {
        let version = nvrtc.version;
        let options = self.options(nvrtc, target);
        let files: Vec<_> =
            PRELUDE.iter().chain(&self.files).map(|file| file.fingerprint).collect();
        format!("{version:?} {options:?} {files:x?}\n{}", self.code)
    }
}

/// The name that the prelude gives a type.
pub(super) fn c_type(dtype: DType) -> &'static str {
    match dtype {
        DType::F32 => "f32",
        DType::F64 => "f64",
        DType::BF16 => "bf16",
        DType::F16 => "f16",
        DType::I64 => "i64",
        DType::I32 => "i32",
        DType::U8 => "u8",
        DType::Bool => "bool",
    }
}

/// Whether positions up to `reach` need 64 bits. The margin is for threads past the end.
pub(super) fn is_wide(reach: usize) -> bool {
    reach >= (1 << 31) - (1 << 24)
}

/// Defines `Index`, and `Offset`, its unsigned twin.
pub(super) fn index_types(is_wide: bool) -> String {
    let bits = if is_wide { 64 } else { 32 };
    format!("using Index = i{bits};\nusing Offset = u{bits};\n")
}
