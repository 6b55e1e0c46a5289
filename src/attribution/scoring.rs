//! What is scored, and how.

use std::ops::Range;
use std::path::PathBuf;

use crate::data::{Examples, Source};
use crate::error::{Result, ensure, error};
use crate::extract::{
    DEFAULT_PROJECTION_DIM, Settings, Shard, data_fingerprint, fingerprint, named,
};

const DEFAULT_TOP: usize = 10;
const MAX_EXPLAINED: usize = 1000;

/// What is added to the second moment, as a share of its mean.
const EKFAC_DAMPING: f64 = 0.5;
pub(super) const PROJECTED_DAMPING: f64 = 0.1;

/// Its second-moment matrix takes 8 GiB.
pub(super) const MAX_PROJECTION_DIM: usize = 1 << 15;

named! {
    /// How the gradients `a` and `b` of two examples make a score.
    pub enum Method {
        /// `a' inverse(F + damping) b` for whole gradients, where `F` is an eigenvalue-corrected
        /// Kronecker factorisation of their second moment over the training set.
        Ekfac = "ekfac",
        /// Minus the derivative of a query's loss by an example's weight, through the whole run of
        /// [`Job::train`](crate::extract::Job::train) that wrote the model.
        Replay = "replay",
        /// `a' inverse(F + damping) b` for projected gradients, where `F` is their second moment over
        /// the training set. It discounts the directions that most examples share.
        Preconditioned = "preconditioned",
        /// `a . b`
        Dot = "dot",
        /// `a . b` over both norms, or 0 if either is 0.
        Cosine = "cosine",
    }
}

#[derive(Clone, Debug)]
pub(super) enum Question {
    Suspects,
    SelfInfluence,
    Queries(Box<Source>),
}

/// The scores that [`Job::score`](crate::extract::Job::score) writes.
#[derive(Clone, Debug)]
#[must_use]
pub struct Scoring {
    pub(super) question: Question,
    top: Option<usize>,
    /// Once the job knows whether it has data or a saved projection, only suspects have none.
    pub(super) method: Option<Method>,
    pub(super) projection_dim: Option<usize>,
    pub(super) seed: Option<u64>,
    damping: Option<f64>,
    pub(super) factors: Option<PathBuf>,
    pub(super) save_factors: Option<PathBuf>,
    pub(super) data: Option<Source>,
    pub(super) explain: Option<usize>,
    pub(super) shard: Option<Shard>,
    pub(super) resume: bool,
}

impl Scoring {
    fn of(question: Question) -> Self {
        Self {
            question,
            top: None,
            method: None,
            projection_dim: None,
            seed: None,
            damping: None,
            factors: None,
            save_factors: None,
            data: None,
            explain: None,
            shard: None,
            resume: false,
        }
    }

    /// The training examples by how wrong they look, the most suspect first, in the columns `index,score`.
    pub fn suspects() -> Self {
        Self::of(Question::Suspects)
    }

    /// Each training example with itself, highest first, in the columns `index,score`.
    ///
    /// A high score marks an example that the others do not explain, be it wrong, rare or long.
    pub fn self_influence() -> Self {
        Self::of(Question::SelfInfluence)
    }

    /// The most helpful and most harmful training examples for each example in `queries`, in the columns
    /// `query,rank,index,score`. Their target and normalisation default to those of the training data.
    ///
    /// A positive score says that training on the example lowers the query's loss. Ranks count from 1
    /// for the highest positive score, and from -1 for the lowest negative one. A table's columns are
    /// matched with the training data's by name.
    pub fn queries(queries: Source) -> Self {
        Self::of(Question::Queries(Box::new(queries)))
    }

    /// The most examples to list at each end, for each query. The default is 10.
    pub fn top(self, examples: usize) -> Self {
        Self { top: Some(examples), ..self }
    }

    /// The default for queries is [`Method::Ekfac`]. It is [`Method::Preconditioned`] for self-influence,
    /// for a saved projection without its [`data`](Self::data), and if [`projection_dim`](Self::projection_dim) is set.
    pub fn method(self, method: Method) -> Self {
        Self { method: Some(method), ..self }
    }

    /// The length of projected gradients. The default is 2048, or that of a saved projection.
    pub fn projection_dim(self, dimensions: usize) -> Self {
        Self { projection_dim: Some(dimensions), ..self }
    }

    /// Seeds the projection, and any sampling. The default is 0, or that of a saved projection.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// What is added to the second moment's diagonal, as a share of that diagonal's mean. The default is
    /// 0.5 for [`Method::Ekfac`], and 0.1 for [`Method::Preconditioned`].
    pub fn damping(self, share: f64) -> Self {
        Self { damping: Some(share), ..self }
    }

    /// Takes EK-FAC's factors from a file that [`save_factors`](Self::save_factors) wrote.
    pub fn factors(self, path: impl Into<PathBuf>) -> Self {
        Self { factors: Some(path.into()), ..self }
    }

    /// Writes EK-FAC's factors to a file, so that other queries need not wait for them.
    pub fn save_factors(self, path: impl Into<PathBuf>) -> Self {
        Self { save_factors: Some(path.into()), ..self }
    }

    /// The training data that a saved projection came from. The best candidates are then scored exactly.
    pub fn data(self, training: Source) -> Self {
        Self { data: Some(training), ..self }
    }

    /// How many queries, or else top examples, get the predictions and the tokens' shares that a
    /// [report](crate::report) shows, from 0 to 1000. The default grows with the training set.
    pub fn explain(self, count: usize) -> Self {
        Self { explain: Some(count), ..self }
    }

    /// Scores one share of the training examples, or for [`Method::Replay`] of the queries.
    /// [`merge`](super::merge) joins the tables.
    pub fn shard(self, shard: Shard) -> Self {
        Self { shard: Some(shard), ..self }
    }

    /// Carries on from where an earlier run stopped, and does nothing if that finished.
    pub fn resume(self, resume: bool) -> Self {
        Self { resume, ..self }
    }

    /// Refuses settings that no model or data could make right. Scoring does this first.
    pub fn validate(&self) -> Result<()> {
        ensure!(self.top != Some(0), InvalidArgument, "--top must be at least 1");
        ensure!(
            self.explain <= Some(MAX_EXPLAINED),
            InvalidArgument,
            "--explain must be from 0 to {MAX_EXPLAINED}, which is the most that a report shows"
        );
        match (&self.question, self.method) {
            (Question::Queries(queries), _) => queries.check()?,
            (Question::Suspects, Some(method)) => {
                return Err(error!(InvalidArgument, "--suspects has no --method {method}")
                    .help("leave out --method, or rank by self-influence with --self"));
            }
            (Question::SelfInfluence, Some(Method::Cosine)) => {
                return Err(error!(InvalidArgument, "every example's cosine with itself is 1")
                    .help("with --self, use --method preconditioned, ekfac or dot"));
            }
            (Question::SelfInfluence, Some(Method::Replay)) => {
                return Err(error!(
                    InvalidArgument,
                    "--self would replay the run for each example"
                )
                .help("give the examples that you care about as --query"));
            }
            _ => {}
        }
        if let Some(data) = &self.data {
            data.check()?;
            ensure!(self.query_source().is_some(), InvalidArgument, "--data needs --query");
        }
        ensure!(
            self.factors.is_none() || self.save_factors.is_none(),
            InvalidArgument,
            "--factors reads the factors that --save-factors writes: give one of them"
        );
        let dimensions = self.projection().0;
        ensure!(
            (1..=MAX_PROJECTION_DIM).contains(&dimensions),
            InvalidArgument,
            "--projection-dim must be from 1 to {MAX_PROJECTION_DIM}, got {dimensions}"
        );
        if let Some(damping) = self.damping {
            ensure!(
                (1e-8..=1e8).contains(&damping),
                InvalidArgument,
                "--damping must be from 1e-8 to 1e8, got {damping:?}"
            );
        }
        Ok(())
    }

    /// These settings with their method, for a job that names its training data.
    pub(super) fn for_data(&self) -> Result<Self> {
        if self.data.is_some() {
            return Err(error!(InvalidArgument, "--data goes with a saved projection")
                .help("leave it out: the training data is already given"));
        }
        let default = match self.question {
            Question::Suspects => None,
            _ if self.has_factors() => Some(Method::Ekfac),
            Question::Queries(_) if self.projection_dim.is_none() => Some(Method::Ekfac),
            _ => Some(Method::Preconditioned),
        };
        let settled = Self { method: self.method.or(default), ..self.clone() };
        if settled.method == Some(Method::Preconditioned) && self.shard.is_some() {
            return Err(error!(InvalidArgument, "every shard would have to project all the examples")
                .help("shard `extract --what projection` and score the merged file, or use --method ekfac"));
        }
        settled.warn_of_unused_settings(false);
        Ok(settled)
    }

    /// These settings with their method, for a job that names a saved projection.
    pub(super) fn for_index(&self) -> Result<Self> {
        let needs_data = |flag: &str| {
            Err(error!(InvalidArgument, "{flag} needs the training data, not a saved projection")
                .help("name the data in its place"))
        };
        match (&self.question, self.method) {
            (Question::Suspects, _) => return needs_data("--suspects"),
            (_, Some(Method::Replay)) => return needs_data("--method replay"),
            (_, Some(Method::Ekfac)) if self.data.is_none() => return needs_data("--method ekfac"),
            (_, Some(Method::Preconditioned)) if self.data.is_some() => {
                return Err(error!(InvalidArgument, "--method preconditioned has no exact scores")
                    .help("with --data, use --method ekfac, dot or cosine"));
            }
            _ => {}
        }
        let default = if self.data.is_some() { Method::Ekfac } else { Method::Preconditioned };
        let settled = self.clone().method(self.method.unwrap_or(default));
        settled.warn_of_unused_settings(true);
        Ok(settled)
    }

    /// The method of any scores but suspects, once it is settled.
    pub(super) fn method_used(&self) -> Method {
        self.method.expect("the job has settled the method")
    }

    /// `None` for a method that has none.
    pub(super) fn damping_used(&self) -> Option<f64> {
        let default = match self.method? {
            Method::Ekfac => EKFAC_DAMPING,
            Method::Preconditioned => PROJECTED_DAMPING,
            Method::Replay | Method::Dot | Method::Cosine => return None,
        };
        Some(self.damping.unwrap_or(default))
    }

    pub(super) fn query_source(&self) -> Option<&Source> {
        match &self.question {
            Question::Queries(source) => Some(source),
            Question::Suspects | Question::SelfInfluence => None,
        }
    }

    /// The projection's dimensions and seed.
    pub(super) fn projection(&self) -> (usize, u64) {
        (self.projection_dim.unwrap_or(DEFAULT_PROJECTION_DIM), self.seed.unwrap_or(0))
    }

    pub(super) fn listed_at_each_end(&self) -> usize {
        self.top.unwrap_or(DEFAULT_TOP)
    }

    /// The indices that this shard takes, out of `count`.
    pub(super) fn share_of(&self, count: usize) -> Range<usize> {
        self.shard.map_or(0..count, |shard| shard.range(count))
    }

    /// Adds what decides the scores of this many training `examples`, beside the model and their data.
    pub(super) fn add_to(
        &self,
        settings: &mut Settings,
        examples: usize,
        queries: Option<&Examples>,
    ) -> Result<()> {
        let question = match self.question {
            Question::Suspects => "suspects",
            Question::SelfInfluence => "self",
            Question::Queries(_) => "query",
        };
        settings.set("scores", question);
        settings.set("examples", examples);
        settings.set_if("method", self.method);
        settings.set_if("projection_dim", self.projection_dim);
        settings.set_if("seed", self.seed);
        settings.set_if("damping", self.damping_used());
        settings.set_if("shard", self.shard);
        settings.set_if("rescored", self.data.is_some().then_some(true));
        if let Some(path) = &self.factors {
            settings.set("factors", path.display());
            settings.set("factors_fingerprint", fingerprint(std::slice::from_ref(path))?);
        }
        if let (Some(source), Some(queries)) = (self.query_source(), queries) {
            settings.set("top", self.listed_at_each_end());
            settings.set("queries", queries.len());
            settings.set("query", source.path.display());
            settings.set_if("query_labels", source.labels.as_ref().map(|path| path.display()));
            settings.set("query_fingerprint", data_fingerprint(source)?);
            let hex = |hash: u128| format!("{hash:032x}");
            settings.set_if("query_images_fingerprint", queries.images_fingerprint().map(hex));
        }
        Ok(())
    }

    fn has_factors(&self) -> bool {
        self.factors.is_some() || self.save_factors.is_some()
    }

    fn warn_of_unused_settings(&self, has_index: bool) {
        if self.top.is_some() && self.query_source().is_none() {
            tracing::warn!("--top has no effect without --query: every example is ranked");
        }
        let is_projected = has_index || self.method == Some(Method::Preconditioned);
        let is_ekfac = self.method == Some(Method::Ekfac);
        let is_random = is_projected || is_ekfac || self.method.is_none();
        let unused = [
            ("--damping", self.damping.is_some() && self.damping_used().is_none()),
            ("--projection-dim", self.projection_dim.is_some() && !is_projected),
            ("--seed", self.seed.is_some() && !is_random),
            ("--factors", self.factors.is_some() && !is_ekfac),
            ("--save-factors", self.save_factors.is_some() && !is_ekfac),
        ];
        for (flag, _) in unused.into_iter().filter(|&(_, is_unused)| is_unused) {
            match self.method {
                Some(method) => tracing::warn!("{flag} has no effect with --method {method}"),
                None => tracing::warn!("{flag} has no effect with --suspects"),
            }
        }
    }
}
