//! Projected gradients on disk: saved by an extraction, or computed for one job.

use std::fs::File;
use std::ops::Range;

use super::Scoring;
use super::scoring::MAX_PROJECTION_DIM;
use super::stage::stage;
use super::survey::Survey;
use crate::array::{Array, DType, unreadable};
use crate::data::Examples;
use crate::error::{Result, ensure, error};
use crate::extract::{Gradients, Journal, Loaded, Output, Pass, Projection, Rows};

/// A row of `f32` for each example, which is not finite if the example is not.
pub(super) struct Index {
    rows: Rows,
    /// The rows whose loss is not finite, in order. A saved projection of theirs may be.
    voided: Vec<usize>,
    pub projection: Projection,
}

impl Index {
    pub fn open(saved: &Gradients<'_>, scoring: &Scoring, limit: Option<usize>) -> Result<Self> {
        let (path, tensor) = (saved.arrays.path(), Output::Projection.tensor_name());
        let (name, seed) = (path.display(), saved.settings.get("seed").map(str::parse));
        let (true, Some(Ok(seed))) = (saved.arrays.has(tensor), seed) else {
            return Err(error!(InvalidArgument, "{name} holds gradients, but no projection")
                .help("name the training data, or a file from `extract --what projection`"));
        };
        let map_name = saved.settings.get("projection_map").unwrap_or("not set");
        let Ok(map) = map_name.parse() else {
            return Err(error!(
                Format,
                "{name} was projected with a random map that is not known here"
            )
            .detail(format_args!("`projection_map` is {map_name}"))
            .help("upgrade pergrad, or extract the projection again"));
        };
        if saved.settings.get("shard").is_some() {
            return Err(
                error!(InvalidArgument, "{name} is one shard").help("`pergrad merge` them all")
            );
        }
        let ty = saved.arrays.ty(tensor)?;
        let (DType::F32, &[rows @ (1..), dimensions @ (1..)]) = (ty.dtype, ty.shape.as_slice())
        else {
            return Err(error!(Format, "the projection in {name} is {ty}, not a matrix of f32"));
        };
        ensure!(
            dimensions <= MAX_PROJECTION_DIM,
            InvalidArgument,
            "{name} has {dimensions} dimensions, and at most {MAX_PROJECTION_DIM} can be scored"
        );
        ensure!(
            scoring.seed.is_none_or(|given| given == seed)
                && scoring.projection_dim.is_none_or(|given| given == dimensions),
            InvalidArgument,
            "{name} has --projection-dim {dimensions} and --seed {seed}: leave those flags out"
        );
        let file = File::open(path).map_err(|cause| unreadable(path, cause))?;
        let rows = rows.min(limit.unwrap_or(rows));
        let losses = saved.arrays.read("loss")?.to_vec::<f32>().into_iter().enumerate();
        let voided = losses.filter_map(|(row, loss)| (!loss.is_finite()).then_some(row)).collect();
        let rows =
            Rows::new((file, path.to_owned()), saved.arrays.locate(tensor).2, rows, dimensions);
        Ok(Self { rows, voided, projection: Projection { map, dimensions, seed } })
    }

    pub fn compute(
        loaded: &mut Loaded<'_>,
        journal: &Journal<'_>,
        pass: &Pass<'_>,
        projection: Projection,
    ) -> Result<Self> {
        let _stage = stage("projecting");
        let rows = loaded.gradient_rows(journal, pass, |_, gradients| projection.of(gradients))?;
        Ok(Self { rows, voided: Vec::new(), projection })
    }

    pub fn of_queries(
        loaded: &mut Loaded<'_>,
        journal: &Journal<'_>,
        examples: &Examples,
        projection: Projection,
    ) -> Result<Self> {
        let indices = &Vec::from_iter(0..examples.len());
        let pass = Pass { name: "projected-queries", examples, indices, sums: &[] };
        Self::compute(loaded, journal, &pass, projection)
    }

    pub fn len(&self) -> usize {
        self.rows.count
    }

    pub fn dimensions(&self) -> usize {
        self.rows.width
    }

    /// These rows, `size` at a time, with their indices.
    pub fn blocks(
        &self,
        all: Range<usize>,
        size: usize,
    ) -> impl Iterator<Item = Result<(Range<usize>, Array)>> {
        all.clone().step_by(size).map(move |start| {
            let rows = start..all.end.min(start + size);
            let mut array = self.rows.read(rows.clone())?;
            let values = bytemuck::cast_slice_mut::<_, f32>(array.bytes_mut());
            for (row, values) in rows.clone().zip(values.chunks_mut(self.dimensions())) {
                if self.is_voided(row) {
                    values.fill(f32::NAN);
                }
            }
            Ok((rows, array))
        })
    }

    pub fn survey(&self) -> Result<Survey> {
        let mut survey = Survey::default();
        self.rows.for_each(|example, row| {
            let size = row.iter().map(|value| f64::from(value.abs())).sum();
            survey.add(example, if self.is_voided(example) { f64::NAN } else { size });
        })?;
        Ok(survey)
    }

    fn is_voided(&self, row: usize) -> bool {
        self.voided.binary_search(&row).is_ok()
    }
}
