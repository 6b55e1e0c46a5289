//! Which tensors or columns of a file feed each input of a model, and which are its target.

use super::arrays::Arrays;
use super::classes::Classes;
use super::column::Column;
use super::contents::Contents;
use super::element::{Encoding, lost, survives};
use super::features::Features;
use super::field::Field;
use super::format;
use super::image_column::{self, ImageSpool};
use super::image_input::{self, ReadPreparation};
use super::labels::{self, check_len};
use super::names::Names;
use super::spelling::quoted;
use super::tables::{Fault, Purpose, Rows};
use super::words::{Ids, Words};
use super::{Normalization, Source, shapes};
use crate::data::{Schema, Slot};
use crate::error::{Error, Result, ensure, error};

/// A dataset's numbers, in the shapes that its files give them.
pub(super) struct Fields {
    /// The number of examples, within the source's limit.
    pub len: usize,
    /// Each [survives] the cast to its input's type.
    pub inputs: Vec<Column>,
    /// An error here matters only to a loss that has a target.
    pub target: Result<Column>,
    pub ids: Option<Words>,
    pub schema: Schema,
    /// That of the model's own settings, if they prepared the input.
    pub normalization: Option<Normalization>,
    pub images_fingerprint: Option<u128>,
}

impl Fields {
    pub fn open(
        source: &Source,
        slots: &[Slot],
        images: Option<ReadPreparation<'_>>,
    ) -> Result<Self> {
        source.check()?;
        ensure!(!slots.is_empty(), InvalidArgument, "the model has no inputs to give the data to");
        let mut roles: Vec<_> = slots.iter().map(|slot| slot.name.as_str()).collect();
        if slots.len() == 1 {
            roles.push("image");
        }
        source.check_roles(&roles)?;

        let purpose = Purpose { names: source.known_names().chain(roles).collect(), texts: false };
        let mut doubtful_header = None;
        let mut fields = match format::open(source, &purpose)? {
            Contents::Arrays(mut arrays) => Self::of_arrays(&mut *arrays, source, slots)?,
            Contents::Rows(mut rows) => {
                match (may_be_header(&mut rows), &source.labels) {
                    (Some(error), None) => return Err(error),
                    (doubt, _) => doubtful_header = doubt,
                }
                match slots {
                    [slot] => match image_column::find(&mut rows, &slot.name, source)? {
                        Some(column) => Self::of_images(rows, column, source, slot, images)?,
                        None => Self::of_table(rows, source, slots)?,
                    },
                    _ => Self::of_table(rows, source, slots)?,
                }
            }
        };
        if let Some(path) = &source.labels {
            let first = &fields.inputs[0];
            let labels = labels::numbers(path, source, (&first.title(), first.len))?;
            // The labels are as many as the rows, which settles it unless they have such a header too.
            let starts_with_zero = labels.find_invalid(1, |value| value.to_f64() != 0.0)?.is_some();
            if !(labels.origin.is_text() && starts_with_zero) {
                doubtful_header = None;
            }
            fields.target = Ok(labels);
        }
        match doubtful_header {
            Some(error) => Err(error),
            None => Ok(fields),
        }
    }

    fn of_arrays(arrays: &mut dyn Arrays, source: &Source, slots: &[Slot]) -> Result<Self> {
        let path = source.path.as_path();
        let limit = source.max_examples();
        let names = Names { path, noun: "tensor", all: arrays.names() };
        let target = names.target_of(source)?.pop();
        let mut inputs = Vec::new();
        for slot in slots {
            let index = match (names.role(source, &slot.name)?, slots) {
                (Some(index), _) => index,
                (None, [_]) => only_tensor(&names, slot, target, source)?,
                (None, _) => return Err(missing_input(&names, slot).help(NAME_THE_INPUTS)),
            };
            inputs.push(arrays.column(index, limit)?);
        }
        let first = (&*inputs[0].title(), inputs[0].len);
        let len = first.1.min(limit);
        for (input, slot) in inputs.iter().zip(slots) {
            check_len(input, first)?;
            check_cast(input, slot, len)?;
        }

        let mut column = |index: usize| {
            let column = arrays.column(index, limit)?;
            check_len(&column, first)?;
            Ok(column)
        };
        let target = match target {
            Some(index) => column(index).and_then(|labels| match &source.classes {
                Some(names) => Classes::new(names).positions(labels, len, path),
                None => Ok(labels),
            }),
            None if names.all.is_empty() => {
                Err(error!(Format, "{} has no targets", path.display())
                    .help("give their file with `--labels FILE`"))
            }
            None => Err(names.missing_target(None)),
        };
        let ids = match names.id(source)? {
            Some(index) => Some(Words::of_column(&column(index)?, len, path)?),
            None => None,
        };
        Ok(Self {
            len,
            inputs,
            target,
            ids,
            schema: Schema::default(),
            normalization: None,
            images_fingerprint: None,
        })
    }

    fn of_images(
        mut rows: Rows<'_>,
        column: usize,
        source: &Source,
        slot: &Slot,
        read_preparation: Option<ReadPreparation<'_>>,
    ) -> Result<Self> {
        let preparation = match read_preparation {
            Some(read) if source.normalize.is_none() => Some(read(image_input::channels(slot)?)?),
            _ => None,
        };
        let mut images = ImageSpool::new(&mut rows, column, source)?;
        let target = rows.names.target_of(source)?;
        let schema =
            Schema { features: Vec::new(), class_names: class_names(&rows, &target, source) };
        let mut target = target_field(target, source, &rows)?;
        loop {
            images.append(&mut rows)?;
            append_target(&mut target, &mut rows);
            if !rows.advance()? {
                break;
            }
        }
        let (total, origin, names) = rows.finish()?;
        let len = total.min(source.max_examples());
        let target = target.and_then(|field| field.finish(total, &origin, &names));
        let (images, ids) = images.finish(origin)?;
        let (pixels, hash) = image_input::pixels(images, slot, preparation.as_ref(), [len, total])?;
        let inputs = vec![pixels];
        let normalization = preparation
            .filter(|_| slot.dtype.is_float())
            .map(|steps| Normalization { mean: steps.means, std: steps.deviations });
        Ok(Self { len, inputs, target, ids, schema, normalization, images_fingerprint: Some(hash) })
    }

    fn of_table(mut rows: Rows<'_>, source: &Source, slots: &[Slot]) -> Result<Self> {
        let target = rows.names.target_of(source)?;
        let mut ids = Ids::new(&rows, source)?;
        let mut inputs = Vec::new();
        let mut features = Vec::new();
        for slot in slots {
            let columns = match slots {
                [_] => match Features::find(&mut rows, slot, &target, source)? {
                    Features::Chosen(columns) => columns,
                    Features::Rest(columns) => {
                        if rows.table.has_header() {
                            features.extend(columns.iter().map(|&at| rows.names.all[at].clone()));
                        }
                        columns
                    }
                },
                _ => rows.names.input(source, &slot.name)?,
            };
            if columns.is_empty() {
                return Err(missing_input(&rows.names, slot).help(NAME_THE_INPUTS));
            }
            let mut input = Field::input(columns, slot, &rows)?;
            if let Err(error) = input.append(&mut rows) {
                return Err(if features.len() > 1 { error.help(SET_ASIDE) } else { error });
            }
            check_count(&input, slot, &rows, !target.is_empty() || source.labels.is_some())?;
            inputs.push(input);
        }
        let schema = Schema { features, class_names: class_names(&rows, &target, source) };
        let mut target = target_field(target, source, &rows)?;

        loop {
            ids.append(&mut rows)?;
            append_target(&mut target, &mut rows);
            if !rows.advance()? {
                break;
            }
            if !schema.features.is_empty()
                && let Some(name) = rows.table.new_name()
            {
                let problem = format!("it has the key {}, and the first does not", quoted(name));
                return Err(rows.error(&[], Fault::new(problem)));
            }
            for input in &mut inputs {
                input.append(&mut rows)?;
            }
        }

        let (len, origin, names) = rows.finish()?;
        let finish = |field: Field| field.finish(len, &origin, &names);
        Ok(Self {
            len: len.min(source.max_examples()),
            inputs: inputs.into_iter().map(finish).collect::<Result<_>>()?,
            target: target.and_then(finish),
            ids: ids.finish()?,
            schema,
            normalization: None,
            images_fingerprint: None,
        })
    }
}

const NAME_THE_INPUTS: &str = "the data needs a tensor or a column named after each input, or \
                               `--column INPUT=NAME`; `pergrad inspect MODEL` lists the inputs";
const SET_ASIDE: &str = "every column but the target and an unnamed index is a feature: leave one \
                         out with `--ignore NAME`, or with `--id NAME` if it names the examples";

/// The inner error matters only to a loss that has a target.
fn target_field(columns: Vec<usize>, source: &Source, rows: &Rows<'_>) -> Result<Result<Field>> {
    if columns.is_empty() {
        return Ok(Err(no_target(rows)));
    }
    Ok(Ok(Field::target(columns, source, rows)?))
}

/// Stores the current row's target, or keeps the first fault in its place.
fn append_target(target: &mut Result<Field>, rows: &mut Rows<'_>) {
    if let Ok(field) = target
        && let Err(error) = field.append(rows)
    {
        *target = Err(error);
    }
}

/// Those of a `ClassLabel` target whose numbers are fed as they are.
fn class_names(rows: &Rows<'_>, target: &[usize], source: &Source) -> Vec<String> {
    match target {
        &[only] if source.classes.is_none() => {
            rows.table.class_names(only).unwrap_or_default().to_vec()
        }
        _ => Vec::new(),
    }
}

/// The tensor for a model's only input, when none has that input's name.
fn only_tensor(
    names: &Names<'_>,
    slot: &Slot,
    target: Option<usize>,
    source: &Source,
) -> Result<usize> {
    if source.column_for("image").is_some()
        && let Some(image) = names.role(source, "image")?
    {
        return Ok(image);
    }
    let set_aside = names.set_aside(source)?;
    let is_free = |at: &usize| Some(*at) != target && !set_aside.contains(at);
    let others: Vec<_> = (0..names.all.len()).filter(is_free).collect();
    match (&others[..], target) {
        (&[only], _) => Ok(only),
        ([], None) if names.all.is_empty() => Ok(0),
        // An autoencoder's input is its target.
        ([], Some(only)) if source.chosen_target().is_some() => Ok(only),
        ([_, _], None) => Err(missing_input(names, slot)
            .help("name the target with `--target NAME`, and the other is the input")),
        _ => Err(missing_input(names, slot).help(NAME_THE_INPUTS)),
    }
}

fn missing_input(names: &Names<'_>, slot: &Slot) -> Error {
    let wanted = format!("for the model's input {}", quoted(&slot.name));
    match names.all.is_empty() {
        true => error!(Format, "{} has no named tensor {wanted}", names.path.display()),
        false => names.missing(&wanted),
    }
}

/// Refuses a fraction or an overflow in the first `len` rows of an integer input.
pub(super) fn check_cast(
    input: &Column,
    Slot { name, dtype, .. }: &Slot,
    len: usize,
) -> Result<()> {
    if !dtype.is_float()
        && input.encoding != Encoding::native(*dtype)
        && let Some((place, value)) = input.find_invalid(len, |value| survives(value, *dtype))?
    {
        return Err(error!(DType, "{place}: {}", lost(value, *dtype, name)));
    }
    Ok(())
}

/// Refuses a wrong number of features at the first row, and not after the last.
fn check_count(input: &Field, slot: &Slot, rows: &Rows<'_>, has_target: bool) -> Result<()> {
    let count: usize = input.shape().iter().product();
    if count != input.columns.len() || shapes::fit(&input.shape(), &slot.shape).is_some() {
        return Ok(());
    }
    let name = quoted(&slot.name);
    let wanted = slot.shape.iter().try_fold(1usize, |len, &extent| len.checked_mul(extent?));
    if !has_target && wanted == Some(count - 1) {
        let detail = format!("it has {count} columns, and the input {name} takes one fewer");
        return Err(no_target(rows).detail(detail));
    }
    let wanted = wanted.map_or(String::new(), |len| format!("{len}, in "));
    Err(error!(
        Shape,
        "{} has {count} features, but the model's input {name} takes {wanted}the shape {}",
        rows.names.path.display(),
        shapes::pattern(&slot.shape)
    )
    .detail(format_args!("the features are the {}", rows.names.part(&input.columns)))
    .help(SET_ASIDE))
}

/// A first row of `0,1,2` is pandas' names for the columns, but a shorter one may well be an example.
fn may_be_header(Rows { table, names, .. }: &mut Rows<'_>) -> Option<Error> {
    if table.has_header() || names.all.len() >= 3 {
        return None;
    }
    for (column, name) in names.all.iter().enumerate() {
        if table.text(column).ok()?? != *name {
            return None;
        }
    }
    let path = names.path.display();
    let row = quoted(&names.all.join(","));
    let error = error!(
        Format,
        "{path} is ambiguous: its first row, {row}, may be an example or pandas' names for the columns"
    );
    Some(
        error.help(
            "give it a header of words: above that row if it is an example, else in its place",
        ),
    )
}

fn no_target(rows: &Rows<'_>) -> Error {
    if rows.table.has_header() {
        return rows.names.missing_target(None);
    }
    let path = rows.names.path.display();
    let last = rows.names.all.len().saturating_sub(1);
    error!(Format, "{path} has no header, so nothing says which column is the target").help(format!(
        "give its position, from `--target 0` to `--target {last}`, or its file with `--labels FILE`"
    ))
}
