//! Writing a model's file again, with the weights that are in a store.
//!
//! The importer reads only a part of the schema, and rewrites the graph. So the original file is copied
//! field by field, and only what has changed is encoded anew.

use std::collections::HashMap;
use std::fs;
use std::io::Write;
use std::path::Path;

use bytes::Bytes;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};

use super::file::MODEL_FILE;
use super::model::Model;
use super::proto::{self, Kind};
use super::{exporters, training};
use crate::array::Array;
use crate::array::replacement::{cannot_write, destination, replace};
use crate::error::{Result, ensure, error};
use crate::graph::Variable;
use crate::runtime::{LEDGER_KEY, Store};

const DATA_FILE: &str = "model.onnx.data";
/// Of each tensor in that file, for readers that map it.
const ALIGNMENT: usize = 64;
/// The field of a model that has its metadata.
const METADATA: u32 = 14;

impl Model {
    /// Writes `model.onnx` to a folder: the original file, with the store's weights in the types that the
    /// file has, and the record of [private steps](crate::privacy).
    ///
    /// External data goes to `model.onnx.data`, and any `preprocessor_config.json` is copied. The original
    /// files must still be there, and are never replaced.
    pub fn save(&self, store: &Store, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        let original = &self.original;
        fs::create_dir_all(folder).map_err(|cause| cannot_write(folder, cause))?;
        let [path, data] = [MODEL_FILE, DATA_FILE].map(|name| folder.join(name));
        let targets = [destination(&path), destination(&data)];
        if let Some(own) = original.paths.iter().find(|own| targets.contains(&destination(own))) {
            let own = own.display();
            return Err(error!(
                InvalidArgument,
                "saving would replace {own}, the model's own file"
            )
            .help("save to another folder"));
        }

        let mut pieces = Vec::new();
        let mut rewrite = |external: &mut dyn Write| -> Result<()> {
            let unsaved = self.variables().collect();
            let mut writer =
                Writer { model: self, store, unsaved, external, data: &data, offset: 0 };
            pieces = writer.model()?;
            Ok(())
        };
        match original.paths.len() {
            1 => rewrite(&mut std::io::sink())?,
            _ => replace(&data, |file| rewrite(file))?,
        }
        replace(&path, |file| {
            let written = pieces.iter().try_for_each(|piece| file.write_all(piece));
            written.map_err(|cause| cannot_write(&path, cause))
        })?;
        #[cfg(feature = "extract")]
        if let Some(settings) = crate::pretrained::preprocessor_beside(&original.paths[0]) {
            let name = settings.file_name().unwrap_or_default();
            crate::array::replacement::copy(&settings, &folder.join(name))?;
        }
        Ok(())
    }
}

/// An encoded message. Most of its pieces are slices of the original file.
type Pieces = Vec<Bytes>;

struct Writer<'a> {
    model: &'a Model,
    store: &'a Store,
    /// The variables that have not found their place yet.
    unsaved: HashMap<&'a str, Variable>,
    external: &'a mut dyn Write,
    data: &'a Path,
    /// How much external data has been written.
    offset: usize,
}

impl Writer<'_> {
    fn model(&mut self) -> Result<Pieces> {
        let mut pieces = self.message(&self.model.original.own.read()?, Kind::Model, false)?;
        if let Some(name) = self.unsaved.keys().min() {
            return Err(error!(Format, "the model's file has no place for `{name}`")
                .help("save the weights alone, with `Store::save_weights`"));
        }
        if let Some(value) = self.store.ledger_text()? {
            let entry = proto::Entry { key: LEDGER_KEY.to_owned(), value };
            append(&mut pieces, METADATA, encoded(&entry));
        }
        Ok(pieces)
    }

    /// `is_main` is whether the message is the main graph, whose names are those of the variables.
    fn message(&mut self, bytes: &Bytes, kind: Kind, is_main: bool) -> Result<Pieces> {
        let mut pieces = Vec::new();
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let start = rest;
            let (tag, contents) = proto::next_field(&mut rest)?;
            let whole = bytes.slice_ref(&start[..start.len() - rest.len()]);
            let Some(contents) = contents.map(|contents| bytes.slice_ref(contents)) else {
                pieces.push(whole);
                continue;
            };
            let is_record = |entry: proto::Entry| entry.key == LEDGER_KEY;
            let changed = match kind.of_field(tag) {
                None if (kind, tag) == (Kind::Model, METADATA)
                    && is_record(decoded(&contents)?) =>
                {
                    continue;
                }
                Some(Kind::Tensor) => self.tensor(decoded(&contents)?, is_main)?,
                Some(Kind::Node) if is_main => Some(self.node(&contents)?),
                Some(inner @ (Kind::Graph | Kind::Function | Kind::Node | Kind::Attribute)) => {
                    let is_main = (kind, inner) == (Kind::Model, Kind::Graph);
                    Some(self.message(&contents, inner, is_main)?)
                }
                _ => None,
            };
            match changed {
                Some(changed) => append(&mut pieces, tag, changed),
                None => pieces.push(whole),
            }
        }
        Ok(pieces)
    }

    fn node(&mut self, bytes: &Bytes) -> Result<Pieces> {
        let original: proto::Node = decoded(bytes)?;
        let mut node = original.clone();
        training::switch_off(&mut node, &self.model.original.switched);
        let graph = &self.model.document.graph;
        exporters::put_back_linear(&mut node, graph, &mut |name| self.take(name))?;
        // Bytes are compared, as an attribute may be NaN.
        if node.encode_to_vec() == original.encode_to_vec() {
            return self.message(bytes, Kind::Node, false);
        }
        Ok(encoded(&node))
    }

    /// `None` if the tensor stays as it is.
    fn tensor(&mut self, old: proto::Tensor, is_main: bool) -> Result<Option<Pieces>> {
        let trained = if is_main { self.take(&old.name)? } else { None };
        let raw = match trained {
            Some(value) => stored_bytes(&value, &old)?,
            None if old.is_external => self.model.original.folder.inlined(&old)?.raw,
            None => return Ok(None),
        };
        let proto::Tensor { name, dims, element, is_external, .. } = old;
        let mut tensor = proto::Tensor { name, dims, element, is_external, ..Default::default() };
        if is_external {
            tensor.external = self.write_external(&raw)?;
        } else {
            tensor.raw = raw;
        }
        Ok(Some(encoded(&tensor)))
    }

    fn take(&mut self, name: &str) -> Result<Option<Array>> {
        self.unsaved.remove(name).map(|variable| self.store.get(variable)).transpose()
    }

    /// Returns the entries that say where the bytes are.
    fn write_external(&mut self, raw: &[u8]) -> Result<Vec<proto::Entry>> {
        let start = self.offset.next_multiple_of(ALIGNMENT);
        for part in [&[0; ALIGNMENT][..start - self.offset], raw] {
            self.external.write_all(part).map_err(|cause| cannot_write(self.data, cause))?;
        }
        self.offset = start + raw.len();
        let entry = |key: &str, value| proto::Entry { key: key.to_owned(), value };
        Ok(vec![
            entry("location", DATA_FILE.to_owned()),
            entry("offset", start.to_string()),
            entry("length", raw.len().to_string()),
        ])
    }
}

/// A value in the type and the shape that the file has for it.
fn stored_bytes(value: &Array, old: &proto::Tensor) -> Result<Bytes> {
    let ty = old.ty()?;
    let narrowed = value.cast(ty.dtype);
    let finite = |array: &Array| array.scalars().filter(|it| it.to_f64().is_finite()).count();
    ensure!(
        ty.dtype.size() >= value.dtype().size() || finite(&narrowed) == finite(value),
        OutOfRange,
        "`{}` has grown too large for the file's {}",
        old.name,
        ty.dtype
    );
    if ty.shape == value.shape() {
        return Ok(Bytes::copy_from_slice(narrowed.bytes()));
    }
    Ok(exporters::with_second_bias(&narrowed).into())
}

fn decoded<M: Message + Default>(bytes: &Bytes) -> Result<M> {
    M::decode(bytes.clone()).map_err(|cause| error!(Format, "the model's file is damaged: {cause}"))
}

fn encoded(message: &impl Message) -> Pieces {
    vec![message.encode_to_vec().into()]
}

fn append(pieces: &mut Pieces, tag: u32, contents: Pieces) {
    let mut head = Vec::new();
    encode_key(tag, WireType::LengthDelimited, &mut head);
    encode_varint(contents.iter().map(|piece| piece.len() as u64).sum(), &mut head);
    pieces.push(head.into());
    pieces.extend(contents);
}
