//! Datasets, their batches, and files of arrays.

use pergrad::data::{Batches, Dataset, load_safetensors, save_safetensors};
use pergrad::{Array, DType, ErrorKind, Result};
use safetensors::SafeTensors;

use crate::common::{assert_fails, random};

/// Example `i` is the row `[i, -i]` with the label `i`.
fn counting(len: u8) -> Result<Dataset<2>> {
    let rows: Vec<_> = (0..len).flat_map(|i| [f32::from(i), -f32::from(i)]).collect();
    Dataset::new([Array::new(&[len.into(), 2], &rows)?, (0..len).collect::<Vec<_>>().into()])
}

/// Each batch's labels, once it is checked that the rows still go with them.
fn labels(batches: impl Iterator<Item = [Array; 2]>) -> Vec<Vec<u8>> {
    let checked = |[rows, labels]: [Array; 2]| {
        let expected: Vec<_> = labels.to_vec::<f32>().into_iter().flat_map(|i| [i, -i]).collect();
        assert_eq!(rows, Array::new(&[labels.len(), 2], &expected).unwrap());
        labels.to_vec()
    };
    batches.map(checked).collect()
}

#[test]
fn the_last_batch_is_short_or_left_out() -> Result<()> {
    let data = counting(5)?;
    assert_eq!(labels(data.batches(2)?), [vec![0, 1], vec![2, 3], vec![4]]);
    assert_eq!(labels(data.batches(2)?.drop_last(true)), [[0, 1], [2, 3]]);
    assert_eq!(labels(data.batches(usize::MAX)?), [[0, 1, 2, 3, 4]]);
    assert_eq!(data.batches(6)?.drop_last(true).count(), 0);
    assert_eq!(counting(0)?.batches(2)?.shuffled(1).count(), 0);
    Ok(())
}

#[test]
fn a_shuffle_visits_each_example_once_in_an_order_set_by_its_seed() -> Result<()> {
    let data = counting(50)?;
    let order = |seed| data.batches(8).map(|batches| labels(batches.shuffled(seed)).concat());
    let mut sorted = order(1)?;
    sorted.sort_unstable();
    assert_eq!(sorted, (0..50).collect::<Vec<_>>());
    assert_eq!(order(1)?, order(1)?);
    assert!(order(1)? != order(2)? && order(1)? != sorted);

    // The examples that are left out change with the seed, in whichever order the two are asked for.
    assert_eq!(labels(data.batches(8)?.drop_last(true).shuffled(1)).concat(), order(1)?[..48]);
    assert_eq!(labels(data.batches(8)?.shuffled(1).drop_last(true)).concat(), order(1)?[..48]);
    Ok(())
}

#[test]
fn every_order_is_about_as_likely() -> Result<()> {
    let (data, mut counts) = (counting(3)?, std::collections::HashMap::new());
    for seed in 0..1200 {
        *counts.entry(labels(data.batches(3)?.shuffled(seed))).or_insert(0) += 1;
    }
    assert!(counts.len() == 6 && counts.values().all(|n| (150..250).contains(n)), "{counts:?}");
    Ok(())
}

#[test]
fn skipping_resumes_in_the_middle_of_an_epoch() -> Result<()> {
    let data = counting(7)?;
    let mut batches: Batches<'_, 2> = data.batches(2)?.shuffled(3);
    assert_eq!(labels(batches.clone().skip(2)), labels(batches.clone())[2..]);
    assert_eq!(batches.len(), 4);
    assert!(batches.nth(2).is_some() && batches.len() == 1);
    assert!(batches.nth(usize::MAX).is_none() && batches.len() == 0);
    Ok(())
}

#[test]
fn selecting_repeats_examples_and_refuses_ones_that_do_not_exist() -> Result<()> {
    let data = counting(3)?;
    assert_eq!(
        labels([data.select(&[2, 0, 2])?, data.select(&[])?].into_iter()),
        [vec![2, 0, 2], vec![]]
    );
    assert_fails(data.select(&[0, 3]), ErrorKind::OutOfRange, &["example 3", "0..3"]);
    assert_fails(data.batches(0), ErrorKind::InvalidArgument, &["batch size"]);
    assert_fails(
        Dataset::new([random(&[3, 2], 1), random(&[2], 1)]),
        ErrorKind::Shape,
        &["[3, 2]"],
    );
    assert_fails(Dataset::new([1.0f32.into()]), ErrorKind::Shape, &["first axis"]);
    assert_fails(Dataset::new([]), ErrorKind::Shape, &["first axis"]);
    Ok(())
}

#[test]
fn files_of_every_type_open_in_the_reference_reader_and_come_back_the_same() -> Result<()> {
    use DType::{BF16, Bool, F16, F32, F64, I32, I64, U8};
    let values = Array::new(&[3, 1], &[0.0, 1.0, 77.5])?;
    let mut arrays = [U8, F32, Bool, BF16, F64, F16, I32, I64]
        .map(|dtype| (dtype.to_string(), values.cast(dtype)))
        .to_vec();
    arrays.extend([("\"empty\"".into(), random(&[0, 2], 1)), ("scalar é".into(), 1.5f32.into())]);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("arrays.safetensors");
    save_safetensors(&path, arrays.iter().map(|(name, array)| (name, array)), &[("by", "me")])?;

    let bytes = std::fs::read(&path).unwrap();
    let (header_len, header) = SafeTensors::read_metadata(&bytes).unwrap();
    assert_eq!(header.metadata().as_ref().unwrap()["by"], "me");
    for (name, array) in &arrays {
        let info = header.info(name).unwrap();
        assert_eq!(info.shape, array.shape());
        assert!((header_len + info.data_offsets.0).is_multiple_of(array.dtype().size()), "{name}");
    }
    let reference = SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(reference.tensor("u8").unwrap().data(), [0, 1, 77]);
    assert_eq!(load_safetensors(&path)?, arrays.into_iter().collect());
    Ok(())
}

#[test]
fn a_save_that_fails_leaves_the_folder_as_it_was() -> Result<()> {
    let (folder, array) = (tempfile::tempdir().unwrap(), Array::from(1.0f32));
    let (path, taken) = (folder.path().join("file"), folder.path().join("folder"));
    std::fs::write(&path, "earlier").unwrap();
    std::fs::create_dir(&taken).unwrap();
    let twice = save_safetensors(&path, [("x", &array), ("x", &array)], &[]);
    assert_fails(twice, ErrorKind::InvalidArgument, &["`x`"]);
    assert_fails(save_safetensors(&taken, [("x", &array)], &[]), ErrorKind::Io, &["folder"]);
    assert_eq!(std::fs::read_to_string(&path).unwrap(), "earlier");
    assert_eq!(folder.path().read_dir().unwrap().count(), 2);
    Ok(())
}
