//! Seeded mutations of every fixture. `PERGRAD_TEST_MUTATIONS=N` tries more of them.

use fastrand::Rng;

use super::*;
use crate::data::files::Texts;

fn mutate(bytes: &mut Vec<u8>, random: &mut Rng) {
    const TOKENS: [&[u8]; 12] = [
        b"\"",
        b",",
        b"\n",
        b"\r",
        b"[",
        b"]",
        b"\\",
        b"\0",
        b"\xc3\xa9",
        b"99999999999999999999",
        b"\xff\xff\xff\xff\x07",
        b"\xfe\xff\xff\xff\x07",
    ];
    let at = random.usize(..=bytes.len());
    let end = |len: usize| bytes.len().min(at + len);
    let (token, span) = (TOKENS[random.usize(..TOKENS.len())], at..end(random.usize(1..16)));
    let (range, with) = match random.u8(..7) {
        0 | 1 => (at..end(1), vec![random.u8(..)]),
        2 => (at..end(token.len()), token.to_vec()),
        3 => (at..end(random.usize(..2)), token.to_vec()),
        4 => (span, Vec::new()),
        5 => (at..at, bytes[span].repeat(random.usize(1..40))),
        _ => (at..end(1), Vec::from_iter(bytes.get(at).map(|byte| byte ^ 1 << random.u8(..8)))),
    };
    bytes.splice(range, with);
}

/// Whatever opens can be read to its end, and whatever does not is refused by name.
#[test]
fn no_mutation_panics_or_fails_late() {
    let count = std::env::var("PERGRAD_TEST_MUTATIONS").map_or(100, |count| count.parse().unwrap());
    let (folder, mut random, mut opened) = (Folder::new(), Rng::with_seed(1), 0);
    let x = [Slot { shape: vec![None, Some(3)], ..slot("x", DType::F32, &[]) }];
    for path in ["same", "pairs", "texts"].into_iter().flat_map(fixtures) {
        let original = std::fs::read(&path).unwrap();
        for _ in 0..count {
            let mut bytes = original.clone();
            (0..random.u8(1..4)).for_each(|_| mutate(&mut bytes, &mut random));
            let source = folder.source("mutant", &bytes);
            let outcome = if path.starts_with(fixture("texts")) {
                Texts::open(&source).map(|texts| (0..texts.len()).all(|at| texts.get(at).is_ok()))
            } else {
                let target = if random.bool() { three_classes() } else { Target::None };
                let examples = Numbers::open(&source, &x).and_then(|own| own.with_target(target));
                examples.map(|own| own.batch(&Vec::from_iter(0..own.len())).is_ok())
            };
            opened += usize::from(outcome.is_ok());
            let is_sound = outcome.clone().unwrap_or_else(|e| e.to_string().contains("mutant"));
            assert!(is_sound, "{outcome:?} from {path:?} as {}", bytes.escape_ascii());
        }
    }
    assert!(opened > count, "the mutations are too rough to reach the readers");
}
