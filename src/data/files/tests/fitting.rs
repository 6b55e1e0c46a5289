//! Fitting a file's numbers to a model and a loss.

use super::*;
use crate::data::files::shapes::fit;

#[test]
fn only_reshapes_that_cannot_mix_up_axes_are_made() {
    // An extent of 0 stands for a free axis, and an empty answer for none.
    let cases: [(&[usize], &[usize], &[usize]); 14] = [
        (&[28, 28], &[1, 28, 28], &[1, 28, 28]),
        (&[28, 28, 1], &[1, 0, 0], &[1, 28, 28]),
        (&[28, 28], &[0, 28, 28], &[1, 28, 28]),
        (&[1, 7], &[0, 0], &[1, 7]),
        (&[], &[0], &[1]),
        (&[784], &[1, 28, 28], &[1, 28, 28]),
        (&[12], &[0, 4], &[3, 4]),
        (&[28, 28], &[784], &[784]),
        (&[784], &[1, 0, 0], &[]),
        (&[13], &[0, 4], &[]),
        (&[8, 8, 3], &[3, 8, 8], &[]),
        (&[3, 2], &[2, 3], &[]),
        (&[3, 2], &[0], &[]),
        (&[5], &[6], &[]),
    ];
    for (shape, wanted, expected) in cases {
        let wanted: Vec<_> = wanted.iter().map(|&extent| (extent > 0).then_some(extent)).collect();
        assert_eq!(fit(shape, &wanted).unwrap_or_default(), expected, "{shape:?} to {wanted:?}");
    }
}

#[test]
fn inputs_are_found_by_name_and_only_floats_are_normalised() -> Result<()> {
    let folder = Folder::new();
    let text =
        "{\"Input IDs\": [9007199254740993, 4.0], \"mask\": [1, 0], \"x\": 7, \"note\": \"\"}";
    let source = folder.source("data.jsonl", text).normalize(1.0, 4.0);
    let ids = Slot { shape: vec![None], ..slot("input_ids", DType::I64, &[]) };
    let slots = [slot("x", DType::F16, &[1]), ids, slot("mask", DType::Bool, &[2])];
    let types = Numbers::open(&source, &slots)?.input_types();
    assert_eq!(
        Vec::from_iter(types.iter().map(|ty| ty.to_string())),
        ["f16[1]", "i64[2]", "bool[2]"]
    );
    let expected = [
        Array::new(&[1, 1], &[1.5f32])?.cast(DType::F16),
        Array::new(&[1, 2], &[9007199254740993i64, 4])?,
        Array::new(&[1, 2], &[true, false])?,
    ];
    assert_eq!(read(&source, &slots, Target::None)?, expected);
    Ok(())
}

#[test]
fn normalising_gives_the_same_bits_from_text_and_from_arrays() {
    let folder = Folder::new();
    let array = npy("<f4", "1,", &1000.1f32.to_le_bytes());
    let [array, text] =
        [folder.source("x.npy", array), folder.source("x.csv", "1000.1")].map(|source| {
            read(&source.normalize(1000.0, 2.0), &[slot("x", DType::F32, &[])], Target::None)
        });
    assert_eq!(array, Ok(vec![Array::from([(1000.1f32 - 1000.0) / 2.0])]));
    assert_eq!(array, text);
}

#[test]
fn each_loss_gets_its_kind_of_target() -> Result<()> {
    let folder = Folder::new();
    let classes = |shape: &[usize]| Target::Classes { shape: shape.to_vec(), count: 3 };
    let cases = [
        ("[2, -100]", classes(&[2]), Array::new(&[1, 2], &[2i64, -100])?),
        ("[0, 1, 0]", classes(&[]), Array::new(&[1, 3], &[0f32, 1.0, 0.0])?),
        ("[[0.5, 0.25, 0.25]]", classes(&[1]), Array::new(&[1, 1, 3], &[0.5f32, 0.25, 0.25])?),
        ("-7", Target::Values { shape: vec![1] }, Array::new(&[1, 1], &[-7f32])?),
        (
            "[true, 0.5]",
            Target::Probabilities { shape: vec![2] },
            Array::new(&[1, 2], &[1f32, 0.5])?,
        ),
    ];
    for (cell, target, expected) in cases {
        let source = folder.source("data.jsonl", format!("{{\"x\": 1, \"target\": {cell}}}"));
        assert_eq!(read(&source, &[slot("x", DType::F32, &[])], target)?[1], expected);
    }
    Ok(())
}

#[test]
fn a_target_may_be_several_columns_or_the_input_itself() -> Result<()> {
    let folder = Folder::new();
    let source = folder.source("data.csv", "u,a,v\n1,2,3\n").target("v, u");
    let batch = read(&source, &[slot("x", DType::F32, &[1])], Target::Values { shape: vec![2] })?;
    assert_eq!(batch, [Array::new(&[1, 1], &[2f32])?, Array::new(&[1, 2], &[3f32, 1.0])?]);

    let source = Source::new(fixture("same/stored.npz")).target("x");
    let batch =
        read(&source, &[slot("x", DType::F32, &[2, 3])], Target::Values { shape: vec![2, 3] })?;
    assert_eq!(batch, [clean(5).remove(0), clean(5).remove(0)]);
    Ok(())
}

#[test]
fn a_loss_with_no_target_does_not_mind_what_the_labels_are() -> Result<()> {
    let folder = Folder::new();
    let source = folder.source("data.csv", "a,label\n3,cat\n");
    assert_eq!(read(&source, &[slot("x", DType::F32, &[])], Target::None)?, [Array::from([3f32])]);
    Ok(())
}
