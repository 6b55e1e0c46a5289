//! One column of one row group, decoded a few rows at a time.

use std::borrow::Cow;
use std::fs::File;
use std::ops::Range;

use half::f16;
use parquet::basic::{Compression, ConvertedType, LogicalType, Type};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader};
use parquet::data_type::{ByteArray, DataType};
use parquet::errors::Result as ParquetResult;
use parquet::file::reader::FileReader;
use parquet::schema::types::{ColumnDescPtr, ColumnDescriptor};

use super::guard::{CheckedPages, check_page_sizes, guarded};
use crate::array::{Convert, Scalar};
use crate::data::files::element::{integer, unsigned};
use crate::data::files::limits;
use crate::data::files::tables::{Fault, Values};

/// How many rows of single numbers are decoded at once. Lists and texts may be long, and come singly.
const BATCH_ROWS: usize = 128;

pub(super) struct Chunk {
    column: ColumnDescPtr,
    reader: ColumnReader,
    /// Once the reader has failed it is not asked again, as it would go on from the next page.
    failure: Option<String>,
    /// The rows that `batch` holds.
    rows: Range<u64>,
    batch: Batch,
    /// The current row, and its position among the batch's values, which leave out nulls.
    row: u64,
    value: usize,
}

/// Parquet's levels say how much of a value's path is not null, and which list it continues.
#[derive(Default)]
struct Batch {
    definition: Vec<i16>,
    repetition: Vec<i16>,
    numbers: Vec<Scalar>,
    strings: Vec<ByteArray>,
}

impl Chunk {
    pub fn open(
        file: &impl FileReader,
        raw: &File,
        group: usize,
        index: usize,
    ) -> Result<Self, Fault> {
        let column = file.metadata().file_metadata().schema_descr().column(index);
        let group_metadata = file.metadata().row_group(group);
        let chunk = group_metadata.columns().get(index).ok_or_else(|| damaged("it is missing"))?;
        if let codec @ (Compression::BROTLI(_) | Compression::LZO) = chunk.compression() {
            let codec = if codec == Compression::LZO { "LZO" } else { "Brotli" };
            let fault = Fault::new(format!("it is compressed with {codec}, which cannot be read"));
            return Err(fault.help("save the file with snappy, zstd, gzip or lz4"));
        }
        check_type(&column)?;
        let values_left = chunk.num_values().max(0) as u64;
        let (rows, limit) = (group_metadata.num_rows().max(1) as u64, limits::EXAMPLE_ELEMENTS);
        if values_left / rows > limit as u64 {
            return Err(Fault::new(format!("its lists are longer than the limit of {limit}")));
        }
        let reader = guarded(|| {
            check_page_sizes(raw, chunk)?;
            let pages = file.get_row_group(group)?.get_column_page_reader(index)?;
            Ok(get_column_reader(column.clone(), Box::new(CheckedPages { pages, values_left })))
        });
        let reader = reader.map_err(|cause| damaged(&cause))?;
        Ok(Self {
            column,
            reader,
            failure: None,
            rows: 0..0,
            batch: Batch::default(),
            row: 0,
            value: 0,
        })
    }

    /// Moves forward to a row of the group.
    pub fn seek(&mut self, row: u64) -> Result<(), Fault> {
        while row >= self.rows.end {
            let read = self.failure.take().map_or_else(|| guarded(|| self.read()), Err);
            let read = read.map_err(|cause| damaged(self.failure.insert(cause)))?;
            if read == 0 {
                return Err(damaged("it ends before this row"));
            }
            self.rows = self.rows.end..self.rows.end + read as u64;
            (self.row, self.value) = (self.rows.start, 0);
        }
        while self.row < row {
            self.value += usize::from(!self.is_null());
            self.row += 1;
        }
        Ok(())
    }

    /// Replaces the batch, and returns its number of rows.
    fn read(&mut self) -> ParquetResult<usize> {
        let (column, batch) = (&*self.column, &mut self.batch);
        let is_unsigned =
            matches!(column.converted_type(), ConvertedType::UINT_32 | ConvertedType::UINT_64);
        let scale = (column.converted_type() == ConvertedType::DECIMAL)
            .then(|| 10f64.powi(column.type_scale()));
        let scaled = |value: Scalar| scale.map_or(value, |by| Scalar::Float(value.to_f64() / by));
        let rows = if column.max_rep_level() == 0 { BATCH_ROWS } else { 1 };
        match &mut self.reader {
            ColumnReader::BoolColumnReader(reader) => batch.numbers(reader, rows, integer),
            ColumnReader::FloatColumnReader(reader) => batch.numbers(reader, rows, f32::to_scalar),
            ColumnReader::DoubleColumnReader(reader) => batch.numbers(reader, rows, Scalar::Float),
            ColumnReader::Int32ColumnReader(reader) => batch.numbers(reader, rows, |value| {
                if is_unsigned { integer(value as u32) } else { scaled(integer(value)) }
            }),
            ColumnReader::Int64ColumnReader(reader) => batch.numbers(reader, rows, |value| {
                if is_unsigned { unsigned(value as u64) } else { scaled(integer(value)) }
            }),
            ColumnReader::FixedLenByteArrayColumnReader(reader) => {
                batch.numbers(reader, rows, |value| match (value.data(), scale) {
                    (&[low, high], None) => f16::from_le_bytes([low, high]).to_scalar(),
                    (bytes, _) => scaled(twos_complement(bytes)),
                })
            }
            ColumnReader::ByteArrayColumnReader(reader) if scale.is_some() => {
                batch.numbers(reader, rows, |value| scaled(twos_complement(value.data())))
            }
            ColumnReader::ByteArrayColumnReader(reader) => {
                let (read, strings) = batch.values(reader, 1)?;
                batch.strings = strings;
                Ok(read)
            }
            ColumnReader::Int96ColumnReader(_) => unreachable!("`check_type` refuses timestamps"),
        }
    }

    fn is_null(&self) -> bool {
        let level = self.batch.definition.get((self.row - self.rows.start) as usize);
        level.is_some_and(|&level| level != self.column.max_def_level())
    }

    fn string(&self) -> Result<Option<&str>, Fault> {
        let Some(bytes) = self.batch.strings.first() else { return Ok(None) };
        str::from_utf8(bytes.data()).map(Some).map_err(|_| {
            Fault::new("it holds bytes that are not text, such as an encoded image")
                .help("decode images first, and save their pixels as lists or as an array")
        })
    }

    /// That of a column which is not a list.
    fn number(&self) -> Result<Scalar, Fault> {
        self.batch.numbers.get(self.value).copied().ok_or_else(|| damaged("a value is missing"))
    }

    pub fn numbers(&self, values: &mut Values) -> Result<(), Fault> {
        if self.column.max_rep_level() > 0 {
            return self.list(values);
        }
        match self.string()? {
            _ if self.is_null() => Err(Fault::missing("a null")),
            Some(text) => values.parse(text),
            None => self.number().map(|number| values.push(number)),
        }
    }

    fn list(&self, values: &mut Values) -> Result<(), Fault> {
        let Batch { repetition, numbers, strings, .. } = &self.batch;
        if !strings.is_empty() {
            return Err(Fault::new("expected numbers, got a list of strings"));
        }
        if numbers.len() != repetition.len() {
            return Err(Fault::missing("a null or an empty list"));
        }
        // A value whose level is at most `depth` begins an item of a list at that depth.
        values.shape.clear();
        let mut lists = 1;
        for depth in 1..=self.column.max_rep_level() {
            let items = repetition.iter().filter(|&&level| level <= depth).count();
            let stride = numbers.len().checked_div(items).ok_or_else(Fault::ragged)?;
            let is_even = repetition.iter().step_by(stride).all(|&level| level <= depth);
            if !is_even || stride * items != numbers.len() {
                return Err(Fault::ragged());
            }
            values.shape.push(items / lists);
            lists = items;
        }
        if lists != numbers.len() {
            return Err(damaged("its lists are deeper than its type"));
        }
        values.numbers.extend(numbers);
        Ok(())
    }

    pub fn text(&self) -> Result<Option<Cow<'_, str>>, Fault> {
        if self.column.max_rep_level() > 0 {
            return Err(Fault::new("expected a string, got a list"));
        }
        Ok(match self.string()? {
            _ if self.is_null() => None,
            Some(text) => Some(text.into()),
            None => Some(self.number()?.to_string().into()),
        })
    }
}

impl Batch {
    fn values<T: DataType>(
        &mut self,
        reader: &mut ColumnReaderImpl<T>,
        rows: usize,
    ) -> ParquetResult<(usize, Vec<T::T>)> {
        let Self { definition, repetition, .. } = self;
        definition.clear();
        repetition.clear();
        let mut values = Vec::new();
        let (read, ..) =
            reader.read_records(rows, Some(definition), Some(repetition), &mut values)?;
        Ok((read, values))
    }

    fn numbers<T: DataType>(
        &mut self,
        reader: &mut ColumnReaderImpl<T>,
        rows: usize,
        number: impl Fn(T::T) -> Scalar,
    ) -> ParquetResult<usize> {
        let (read, values) = self.values(reader, rows)?;
        self.numbers.clear();
        self.numbers.extend(values.into_iter().map(number));
        Ok(read)
    }
}

/// Refuses what is stored as a number but is not one.
fn check_type(column: &ColumnDescriptor) -> Result<(), Fault> {
    use ConvertedType::{DATE, DECIMAL, TIME_MICROS, TIME_MILLIS};
    use ConvertedType::{TIMESTAMP_MICROS, TIMESTAMP_MILLIS};
    let held = match (column.physical_type(), column.logical_type_ref(), column.converted_type()) {
        (Type::INT96, ..)
        | (_, Some(LogicalType::Time { .. } | LogicalType::Timestamp { .. }), _)
        | (.., DATE | TIME_MICROS | TIME_MILLIS | TIMESTAMP_MICROS | TIMESTAMP_MILLIS) => {
            "dates or times"
        }
        (_, Some(LogicalType::Float16), _) | (.., DECIMAL) => return Ok(()),
        (Type::FIXED_LEN_BYTE_ARRAY, ..) => "bytes",
        _ => return Ok(()),
    };
    Err(Fault::new(format!("it holds {held}")).help("make the column numeric, or leave it out"))
}

/// A big-endian integer of any length.
fn twos_complement(bytes: &[u8]) -> Scalar {
    let sign = if bytes.first().is_some_and(|&byte| byte >= 0x80) { -1.0 } else { 0.0 };
    Scalar::Float(bytes.iter().fold(sign, |value, &byte| 256.0 * value + f64::from(byte)))
}

fn damaged(cause: &str) -> Fault {
    Fault::new(format!("the column is damaged: {cause}")).help("copy or download the file again")
}
