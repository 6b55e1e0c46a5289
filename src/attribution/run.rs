//! A scoring job from start to end.

use std::io::BufWriter;
use std::path::Path;

use super::index::Index;
use super::{Method, Scoring, exact, projected};
use crate::error::{Result, error};
use crate::extract::{Gradients, Job, Loaded, NonFinite, Objective, Pending, Settings, Summary};

/// The settings of a saved projection that a query's gradient must share.
const SHARED: [&str; 4] = ["model_fingerprint", "parameters", "loss", "normalize"];

/// The indices of the examples whose loss or gradient is not finite.
#[derive(Default)]
pub(super) struct NotFinite {
    pub training: Vec<usize>,
    pub queries: Vec<usize>,
}

impl Job {
    /// Scores the job's data, as the set that its model was trained on, and writes a CSV file.
    ///
    /// In place of the data, the job may name a file with [`Output::Projection`](crate::extract::Output).
    /// The loss, the parameters and the normalisation then default to that file's.
    ///
    /// An example that is not finite gets no score. The summary counts the training examples.
    pub fn score(&self, scoring: &Scoring, path: impl AsRef<Path>) -> Result<Summary> {
        self.validate()?;
        scoring.validate()?;
        let saved = Gradients::open_if_one(&self.data.path)?;
        scoring.warn_of_unused_settings(saved.is_some());
        let index =
            saved.as_ref().map(|saved| Index::open(saved, scoring, self.data.limit)).transpose()?;
        let job = &saved
            .as_ref()
            .map_or(Ok(self.clone()), |saved| self.with_defaults(&saved.settings))?;

        let pending = Pending::claim(path.as_ref())?;
        let store = &mut job.open_store()?;
        let objective = &Objective::open(job, store)?;
        let sources = [&job.data].into_iter().chain(scoring.queries.iter().map(|it| &it.0));
        pending.spare(sources.flat_map(|source| source.paths()).chain(objective.paths()))?;
        if let Some(Gradients { settings, .. }) = &saved {
            let own = Settings::of_model(job, objective, store)?;
            own.only(&SHARED).expect_same(&settings.only(&SHARED), || {
                error!(InvalidArgument, "{} was projected differently", job.data.path.display())
                    .help("use the model and flags that it was extracted with")
            })?;
        }
        let open_queries = |(source, top): &(crate::data::Source, usize)| {
            let mut source = source.clone();
            source.normalize = source.normalize.or(job.data.normalize);
            Ok((objective.examples(store, &source)?, *top))
        };
        let queries: Option<(_, _)> = scoring.queries.as_ref().map(open_queries).transpose()?;
        let queries = queries.as_ref().map(|(examples, top)| (&**examples, *top));

        let (loaded, mut not_finite) =
            (&mut Loaded { job, objective, store }, NotFinite::default());
        let mut from_projections = |loaded: &mut Loaded<'_>, index: Index| {
            let projection = (index.dimensions, index.seed);
            let project =
                |(examples, _)| Index::compute(loaded, examples, projection, pending.folder());
            let projected = queries.map(project).transpose()?;
            let queries = projected.as_ref().zip(queries.map(|it| it.1));
            Ok((index.rows, projected::rank(loaded, scoring, &index, queries, &mut not_finite)?))
        };
        let outcome: Result<_> = match index {
            Some(index) => from_projections(loaded, index),
            None => {
                let training = &*objective.examples(loaded.store, &job.data)?;
                if scoring.method == Method::Preconditioned {
                    let index =
                        Index::compute(loaded, training, scoring.projection(), pending.folder())?;
                    from_projections(loaded, index)
                } else {
                    Ok((
                        training.len(),
                        exact::rank(loaded, scoring.method, training, queries, &mut not_finite)?,
                    ))
                }
            }
        };
        let (examples, ranking) = outcome?;

        let file = pending.create(0)?;
        ranking.write(&mut BufWriter::new(&file)).map_err(|cause| pending.failed(&cause))?;
        pending.publish(&file)?;
        if !not_finite.queries.is_empty() {
            tracing::warn!(
                "the queries {:?} are not finite, and have no scores",
                not_finite.queries
            );
        }
        Ok(Summary::new(examples, 0, NonFinite::of(not_finite.training)))
    }
}
