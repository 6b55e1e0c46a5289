//! The rows of a table that a report shows first, with what only the model can say of them.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::ranking::Scored;
use super::roughness::Roughness;

/// What a report shows unless it is asked for more.
pub(crate) const SHOWN_QUERIES: usize = 24;
pub(crate) const SHOWN_AT_EACH_END: usize = 10;
pub(crate) const SHOWN_SUSPECTS: usize = 24;

/// Splitting one score into its tokens' shares costs about one gradient. EK-FAC takes about six for
/// each training example, so this keeps the splitting a small part of its job.
const EXAMPLES_FOR_EACH_SPLIT: usize = 8;
const LEAST_SPLITS: usize = 40;
const MOST_SPLITS: usize = 240;
/// More queries get shares only once this many examples have them at each end.
const LEAST_SPLITS_AT_EACH_END: usize = 3;

/// A forward pass for one in so many suspects adds little to their job.
const EXAMPLES_FOR_EACH_SUSPECT: usize = 32;
const MOST_SUSPECTS: usize = 200;

/// How much of a table gets details. It depends on the whole job alone, so that shards agree.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Scope {
    pub queries: usize,
    /// At each end of a query's ranking, or at the top of a table with no queries.
    pub rows: usize,
    pub queries_with_shares: usize,
    pub rows_with_shares: usize,
}

impl Scope {
    /// For a ranking of the training `examples` themselves. `asked` is `--explain`.
    pub fn of_ranking(asked: Option<usize>, examples: usize) -> Self {
        let affordable = examples / EXAMPLES_FOR_EACH_SUSPECT;
        let rows = asked.unwrap_or(affordable.clamp(SHOWN_SUSPECTS, MOST_SUSPECTS));
        Self { rows, ..Self::default() }
    }

    pub fn of_queries(asked: Option<usize>, examples: usize, queries: usize, top: usize) -> Self {
        let rows = top.min(SHOWN_AT_EACH_END);
        if let Some(asked) = asked {
            return Self {
                queries: asked,
                rows,
                queries_with_shares: asked,
                rows_with_shares: rows,
            };
        }
        let queries = queries.clamp(1, SHOWN_QUERIES);
        let splits = (examples / EXAMPLES_FOR_EACH_SPLIT).clamp(LEAST_SPLITS, MOST_SPLITS);
        let rows_with_shares = (splits / (2 * queries)).max(LEAST_SPLITS_AT_EACH_END).min(rows);
        let queries_with_shares = queries.min(splits / (2 * rows_with_shares));
        Self { queries, rows, queries_with_shares, rows_with_shares }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Listed {
    pub(super) scope: Scope,
    /// Whether each score is a product over two norms, which its shares must be too.
    #[serde(skip)]
    pub(super) are_cosines: bool,
    /// The first rows of a table with no queries.
    pub ranking: Vec<Row>,
    /// Those of the first queries.
    pub lists: BTreeMap<usize, Ends>,
    /// By their indices in the training data, and among the queries.
    pub examples: BTreeMap<usize, Reading>,
    pub queries: BTreeMap<usize, Reading>,
    /// In the order of the model's outputs, if they have names.
    pub classes: Vec<String>,
    /// Of a run that was replayed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub roughness: Option<Roughness>,
}

/// The helpful rows and the harmful, each from the strongest.
pub(crate) type Ends = [Vec<Row>; 2];

#[derive(Serialize, Deserialize)]
pub(crate) struct Row {
    pub index: usize,
    pub score: f64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shares: Option<Shares>,
}

/// A score in parts, which add up to it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Shares {
    /// For each of the example's [tokens](Reading::tokens), or `None` if it does not count.
    pub tokens: Vec<Option<f32>>,
    /// The part of a classifier's score that comes from no one position.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rest: Option<f32>,
}

/// What the model made of one example.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Reading {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prediction: Option<Prediction>,
    /// The text of each token. Of several that make one letter, the last has it and the others none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tokens: Vec<String>,
    /// For each token, or `None` if it does not count.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub token_losses: Vec<Option<f32>>,
    /// By position, the token or the tag that the model found likelier than the given one.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub expected: BTreeMap<usize, String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Prediction {
    /// The likeliest class, and the one that the data gave, if it gave one.
    Class { likeliest: Class, given: Option<Class> },
    /// Of several independent classes, those with a probability over a half, from the likeliest.
    Classes(Vec<Class>),
    /// The first few outputs of a regression, or the probability of a lone class.
    Values(Vec<f32>),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Class {
    pub index: usize,
    pub probability: f32,
}

impl From<Scored> for Row {
    fn from(Scored { score, index }: Scored) -> Self {
        Self { index, score, shares: None }
    }
}

impl Listed {
    pub(super) fn new(scope: Scope, are_cosines: bool) -> Self {
        Self { scope, are_cosines, ..Self::default() }
    }

    /// Takes a whole table with no queries, highest first.
    pub(super) fn add_ranking(&mut self, ranked: &[Scored]) {
        self.ranking = ranked.iter().take(self.scope.rows).map(|&scored| scored.into()).collect();
    }

    /// Takes the next query's rows, with their ranks.
    pub(super) fn add_query(&mut self, query: usize, ranked: &[(i64, Scored)]) {
        if self.lists.len() >= self.scope.queries {
            return;
        }
        let ends = self.lists.entry(query).or_default();
        for &(rank, scored) in ranked {
            if rank.unsigned_abs() <= self.scope.rows as u64 {
                ends[usize::from(rank < 0)].push(scored.into());
            }
        }
    }

    /// The row of a training example, in a query's ranking or else in the only one.
    pub fn row(&self, query: Option<usize>, index: usize) -> Option<&Row> {
        let is_wanted = |row: &&Row| row.index == index;
        match query {
            Some(query) => self.lists.get(&query)?.iter().flatten().find(is_wanted),
            None => self.ranking.iter().find(is_wanted),
        }
    }

    pub fn rows(&self) -> impl Iterator<Item = &Row> {
        self.ranking.iter().chain(self.lists.values().flatten().flatten())
    }

    /// Adds another shard's. The first rows of the whole are among the first rows of its shards.
    pub(super) fn join(&mut self, other: Self) {
        let scope = if other.scope.rows > self.scope.rows { other.scope } else { self.scope };
        self.scope = scope;
        if self.classes.is_empty() {
            self.classes = other.classes;
        }
        let tested = self.roughness.into_iter().chain(other.roughness);
        self.roughness = tested.max_by(|a, b| a.miss.total_cmp(&b.miss));
        self.ranking.extend(other.ranking);
        self.ranking.sort_by(|a, b| b.score.total_cmp(&a.score).then(a.index.cmp(&b.index)));
        self.ranking.truncate(scope.rows);
        for (query, ends) in other.lists {
            for (own, rows) in self.lists.entry(query).or_default().iter_mut().zip(ends) {
                own.extend(rows);
                own.sort_by_key(|row| Scored { score: row.score, index: row.index });
                own.truncate(scope.rows);
            }
        }
        while self.lists.len() > scope.queries {
            self.lists.pop_last();
        }

        for (index, reading) in other.examples {
            let own = self.examples.entry(index).or_default();
            // Only a shard that split one of its scores has its tokens.
            if own.tokens.is_empty() {
                *own = reading;
            }
        }
        let kept: BTreeSet<_> = self.rows().map(|row| row.index).collect();
        self.examples.retain(|index, _| kept.contains(index));
        self.queries.extend(other.queries);
        self.queries.retain(|query, _| self.lists.contains_key(query));
    }
}
