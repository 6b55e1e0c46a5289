//! A temporary folder in which to run the command.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use pergrad::Array;
use pergrad::data::{load_safetensors, save_safetensors};

use crate::command::{executable, text};
use crate::common::{fixture, random};

pub struct Scratch(tempfile::TempDir);

impl Scratch {
    /// With a reference case's files: `model.onnx`, `data.safetensors` and `expected.safetensors`.
    pub fn with_case(case: &str) -> Self {
        Self::copy_of(&fixture("onnx/cases").join(case))
    }

    /// With the files of a tiny Hugging Face model, and `texts.jsonl`.
    pub fn with_texts(model: &str, texts: &[&str]) -> Self {
        let scratch = Self::copy_of(&fixture("pretrained").join(model));
        let rows = texts.iter().map(|text| format!("{}\n", serde_json::json!({ "text": text })));
        std::fs::write(scratch.path("texts.jsonl"), String::from_iter(rows)).unwrap();
        scratch
    }

    fn copy_of(folder: &Path) -> Self {
        let scratch = Self(tempfile::tempdir().unwrap());
        for file in std::fs::read_dir(folder).unwrap() {
            let file = file.unwrap();
            std::fs::copy(file.path(), scratch.0.path().join(file.file_name())).unwrap();
        }
        scratch
    }

    /// The `mlp` case, whose data is replaced by this many random examples.
    pub fn with_examples(count: usize) -> Self {
        let scratch = Self::with_case("mlp");
        let labels: Vec<_> = (0..count as i64).map(|example| example % 3).collect();
        scratch.save(
            "data.safetensors",
            [("x", &random(&[count, 12], 0)), ("target", &labels.into())],
        );
        scratch
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn save<'a>(&self, name: &str, arrays: impl IntoIterator<Item = (&'a str, &'a Array)>) {
        save_safetensors(self.path(name), arrays, &[]).unwrap();
    }

    pub fn load(&self, name: &str) -> BTreeMap<String, Array> {
        load_safetensors(self.path(name)).unwrap()
    }

    pub fn bytes(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    /// The names in the folder that begin with `prefix`, in order.
    pub fn list(&self, prefix: &str) -> Vec<String> {
        let files = std::fs::read_dir(self.0.path()).unwrap();
        let names = files.map(|file| file.unwrap().file_name().into_string().unwrap());
        let mut names: Vec<_> = names.filter(|name| name.starts_with(prefix)).collect();
        names.sort();
        names
    }

    /// `pergrad` with the words of `line`, to be run in the folder.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(executable());
        command.args(line.split_whitespace()).current_dir(self.0.path());
        command
    }

    /// Checks the exit status, and that each of `phrases` was printed. Returns all that was.
    #[track_caller]
    pub fn expect(&self, line: &str, status: i32, phrases: &[&str]) -> String {
        expect(&mut self.command(line), status, phrases)
    }
}

#[track_caller]
pub fn expect(command: &mut Command, status: i32, phrases: &[&str]) -> String {
    let output = command.output().unwrap();
    let said = text(&output.stderr) + &text(&output.stdout);
    assert_eq!(output.status.code(), Some(status), "{command:?} said: {said}");
    for phrase in phrases {
        assert!(said.contains(phrase), "no `{phrase}` from {command:?}, which said: {said}");
    }
    said
}
