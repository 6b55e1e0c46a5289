//! Losses, norms and parameters' shares, from whichever tensors a file has.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};

use crate::array::{DType, unreadable};
use crate::error::{Result, ensure, error};
use crate::extract::{Gradients, Output, TOKENS};

pub(super) struct Measures {
    /// The dataset's index of row 0.
    pub first_example: usize,
    pub losses: Vec<f64>,
    pub norms: Option<Vec<f64>>,
    /// How many tokens each loss counts, if the model reads texts.
    pub tokens: Option<Vec<f64>>,
    /// Whether the norms are only those of a projection.
    pub are_estimates: bool,
    /// Whether each row's loss and norm are finite.
    pub is_finite: Vec<bool>,
    /// Each parameter's part of the finite rows' summed squared norm, in the model's order.
    pub shares: Vec<(String, f64)>,
}

impl Measures {
    pub fn read(file: &Gradients<'_>) -> Result<Self> {
        let path = file.arrays.path().display();
        let rows = file.rows;
        ensure!(rows > 0, Format, "{path} has no examples");
        let first = file.settings.get("first_example").unwrap_or("0").parse::<usize>().ok();
        let first_example = first
            .filter(|first| first.checked_add(rows).is_some())
            .ok_or_else(|| error!(Format, "{path} is damaged: `first_example` is not an index"))?;

        let tensors = Tensors { file, names: file.arrays.names() };
        let losses = tensors.vector("loss")?;
        let tokens = file.arrays.has(TOKENS).then(|| tensors.vector(TOKENS)).transpose()?;
        let mut each = tensors.by_parameter(Output::ParamNorms);
        if each.is_empty() {
            each = tensors.by_parameter(Output::Grads);
        }
        let (norms, are_estimates) = tensors.norms(&each)?;
        let values = losses.iter().zip(norms.as_ref().unwrap_or(&losses));
        let mut is_finite: Vec<_> = values.map(|(a, b)| a.is_finite() && b.is_finite()).collect();
        // With no norms, only the file's own list tells of a gradient that was not finite.
        for &example in &file.non_finite.listed {
            if (first_example..first_example + rows).contains(&example) {
                is_finite[example - first_example] = false;
            }
        }

        let shares = tensors.shares(&each, &is_finite)?;
        Ok(Self { first_example, losses, norms, tokens, are_estimates, is_finite, shares })
    }

    /// What the examples are ranked by.
    pub fn sizes(&self) -> &[f64] {
        self.norms.as_ref().unwrap_or(&self.losses)
    }
}

/// Reads tensors piece by piece, as gradients may be far larger than memory.
struct Tensors<'a> {
    file: &'a Gradients<'a>,
    names: Vec<String>,
}

impl Tensors<'_> {
    fn find(&self, output: Output) -> Option<&str> {
        self.names.iter().map(String::as_str).find(|&name| name == output.tensor_name())
    }

    /// Each parameter's name and its tensor's.
    fn by_parameter(&self, output: Output) -> Vec<(&str, &str)> {
        let split = self.names.iter().filter_map(|name| Some((name.split_once('/')?, name)));
        let own = split.filter(|((prefix, _), _)| *prefix == output.tensor_name());
        let mut found: Vec<_> = own.map(|((_, parameter), name)| (parameter, &**name)).collect();
        let listed = self.file.settings.get("parameters").unwrap_or_default();
        let listed: Vec<String> = serde_json::from_str(listed).unwrap_or_default();
        let order: HashMap<_, _> = listed.iter().map(String::as_str).zip(0..).collect();
        found.sort_by_key(|(parameter, _)| order.get(parameter).copied().unwrap_or(usize::MAX));
        found
    }

    /// The norms, and whether they are estimates. `each` has the parameters' norms or gradients.
    fn norms(&self, each: &[(&str, &str)]) -> Result<(Option<Vec<f64>>, bool)> {
        if let Some(name) = self.find(Output::Norms) {
            return Ok((Some(self.vector(name)?), false));
        }
        let mut squares = vec![0.0; self.file.rows];
        let mut are_estimates = false;
        if !each.is_empty() {
            for (_, name) in each {
                self.squares(name, |row, square| squares[row] += square)?;
            }
        } else if let Some(name) = self.find(Output::Gram) {
            squares = self.diagonal(name)?;
        } else if let Some(name) = self.find(Output::Projection) {
            self.squares(name, |row, square| squares[row] += square)?;
            are_estimates = true;
        } else {
            return Ok((None, false));
        }
        // Rounding can take a dot product just below 0, and `max` would hide a NaN.
        let norm = |square: f64| if square < 0.0 { 0.0 } else { square.sqrt() };
        Ok((Some(squares.into_iter().map(norm).collect()), are_estimates))
    }

    fn shares(&self, each: &[(&str, &str)], is_finite: &[bool]) -> Result<Vec<(String, f64)>> {
        let mut sums = Vec::new();
        for (parameter, name) in each {
            let mut sum = 0.0;
            self.squares(name, |row, square| sum += if is_finite[row] { square } else { 0.0 })?;
            sums.push((parameter.to_string(), sum));
        }
        if each.is_empty() {
            for (parameter, name) in self.by_parameter(Output::SecondMoment) {
                let mut sum = 0.0;
                self.values(name, |_, value| sum += value)?;
                sums.push((parameter.to_owned(), sum));
            }
        }
        let total: f64 = sums.iter().map(|(_, sum)| sum).sum();
        ensure!(
            total.is_finite() && sums.iter().all(|(_, sum)| *sum >= 0.0) || each.is_empty(),
            Format,
            "{} is damaged: a parameter's norm is not finite where the whole norm is",
            self.file.arrays.path().display()
        );
        if !total.is_finite() {
            return Ok(Vec::new());
        }
        Ok(sums.into_iter().map(|(name, sum)| (name, sum / total.max(f64::MIN_POSITIVE))).collect())
    }

    fn vector(&self, name: &str) -> Result<Vec<f64>> {
        self.check_shape(name, |shape| shape == [self.file.rows])?;
        Ok(self.file.arrays.read(name)?.to_vec())
    }

    fn diagonal(&self, name: &str) -> Result<Vec<f64>> {
        let rows = self.file.rows;
        self.check_shape(name, |shape| shape == [rows, rows])?;
        let mut reader = self.reader(name, 4)?;
        let mut bytes = [0; 4];
        let mut next = || {
            reader.read_exact(&mut bytes)?;
            reader.seek_relative(4 * rows as i64)?;
            Ok(f64::from(f32::from_le_bytes(bytes)))
        };
        (0..rows).map(|_| next().map_err(|cause| self.unreadable(cause))).collect()
    }

    /// Gives each element's row and square.
    fn squares(&self, name: &str, mut visit: impl FnMut(usize, f64)) -> Result<()> {
        self.check_shape(name, |shape| shape.first() == Some(&self.file.rows))?;
        self.values(name, |row, value| visit(row, value * value))
    }

    /// Gives each element's position on the first axis, and its value.
    fn values(&self, name: &str, mut visit: impl FnMut(usize, f64)) -> Result<()> {
        let ty = self.file.arrays.ty(name)?;
        let width: usize = ty.shape.iter().skip(1).product();
        let mut reader = self.reader(name, 1 << 16)?;
        let mut bytes = [0; 4];
        for row in 0..ty.len().checked_div(width).unwrap_or(0) {
            for _ in 0..width {
                reader.read_exact(&mut bytes).map_err(|cause| self.unreadable(cause))?;
                visit(row, f32::from_le_bytes(bytes).into());
            }
        }
        Ok(())
    }

    fn reader(&self, name: &str, buffer: usize) -> Result<BufReader<File>> {
        let arrays = &self.file.arrays;
        let ty = arrays.ty(name)?;
        let path = arrays.path();
        ensure!(ty.dtype == DType::F32, Format, "`{name}` in {} is {ty}, not f32", path.display());
        let start = SeekFrom::Start(arrays.locate(name).2);
        let file = File::open(path).and_then(|mut file| file.seek(start).map(|_| file));
        Ok(BufReader::with_capacity(buffer, file.map_err(|cause| self.unreadable(cause))?))
    }

    fn check_shape(&self, name: &str, fits: impl Fn(&[usize]) -> bool) -> Result<()> {
        let ty = self.file.arrays.ty(name)?;
        let path = self.file.arrays.path().display();
        let rows = self.file.rows;
        ensure!(fits(&ty.shape), Format, "`{name}` in {path} is {ty}, but there are {rows} losses");
        Ok(())
    }

    fn unreadable(&self, cause: std::io::Error) -> crate::Error {
        unreadable(self.file.arrays.path(), cause)
    }
}
