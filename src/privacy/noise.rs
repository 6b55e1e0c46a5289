//! Gaussian noise from ChaCha20, made on the device that uses it. `noise.cu` is the GPU's half.
//!
//! A block of the key stream is eight words for radii and eight for angles, which the Box–Muller
//! transform turns into 16 values. With 32 bits a radius would stop at 6.8, which a large model should
//! pass many times in training. So the rare block with a small word takes 64 more bits for each radius
//! from a second stream, and values reach 11.6.

use std::f32::consts::TAU;

use chacha20::cipher::{StreamCipher, StreamCipherSeek};
use rayon::prelude::*;

use super::key::{Nonce, Purpose, cipher};
use crate::array::{Array, DType};
use crate::backend::cpu::math::{cos, log, sin};
use crate::backend::cpu::simd::vectorised;
use crate::error::ensure;
use crate::graph::Tensor;
use crate::ops::Kernel;

/// The words of eight radii, and then of eight angles.
type Block = [[u32; PAIRS]; 2];

const PAIRS: usize = 8;
/// A radius word below this has too few significant bits.
const TAIL_WORD: u32 = 1 << 16;
/// The value of a word's lowest bit, as a fraction.
const UNIT: f32 = 1.0 / (1u64 << 32) as f32;
const GPU_THREADS: u32 = 128;
/// How many blocks one of the host's threads makes at a time: few enough to stay in its cache.
const CHUNK_BLOCKS: usize = 1024;

/// Standard normal `f32`s for the parameter at this position. `key` is 32 bytes.
pub(super) fn gaussian<'g>(key: Tensor<'g>, parameter: usize, shape: &[usize]) -> Tensor<'g> {
    let len: usize = shape.iter().product();
    let nonces = [Purpose::Noise(parameter), Purpose::NoiseTail(parameter)].map(Purpose::nonce);
    gaussian_blocks(key, nonces, len.div_ceil(2 * PAIRS).max(1)).slice(0, ..len).reshape(shape)
}

fn gaussian_blocks(key: Tensor<'_>, nonces: [Nonce; 2], blocks: usize) -> Tensor<'_> {
    let g = key.graph;
    key.op("privacy_noise", || {
        let fits = blocks <= i32::MAX as usize;
        ensure!(fits, InvalidArgument, "a parameter is too large for noise: split it in two");
        let request = [&[blocks as u32], nonces.as_flattened()].concat();
        let request = g.constant(bytemuck::cast_slice::<u32, i32>(&request));
        let source = format!("#define TAIL_WORD {TAIL_WORD}\n{}", include_str!("noise.cu"));
        let kernel = Kernel::new("privacy_noise", source)
            .grid([(blocks as u32).div_ceil(GPU_THREADS), 1, 1])
            .block([GPU_THREADS, 1, 1]);
        let len = blocks * 2 * PAIRS;
        let [noise] =
            g.kernel(kernel, [key, request], [(DType::F32, vec![len])], move |[key, _]| {
                let mut noise = Array::zeros(DType::F32, &[len])?;
                fill(bytemuck::cast_slice_mut(noise.bytes_mut()), key.bytes().try_into()?, nonces);
                Ok([noise])
            });
        Ok(noise)
    })
}

/// Writes the key stream, and replaces it with the bits of the noise.
fn fill(blocks: &mut [Block], key: [u8; 32], [nonce, tail_nonce]: [Nonce; 2]) {
    let draw = |nonce, first: usize, blocks: &mut [Block]| {
        let mut stream = cipher(key, nonce);
        stream.seek(first * size_of::<Block>());
        stream.write_keystream(bytemuck::cast_slice_mut(blocks));
    };
    blocks.par_chunks_mut(CHUNK_BLOCKS).enumerate().for_each(|(number, chunk)| {
        let first = number * CHUNK_BLOCKS;
        draw(nonce, first, chunk);
        vectorised!(for (index, block) in (first..).zip(chunk) {
            let mut fractions = [0.5; PAIRS];
            if block[0].iter().fold(false, |any, &word| any | (word < TAIL_WORD)) {
                let mut tail = [Block::default()];
                draw(tail_nonce, index, &mut tail);
                let [[high, low]] = tail;
                fractions =
                    std::array::from_fn(|i| (high[i] as f32 + (low[i] as f32 + 0.5) * UNIT) * UNIT);
            }
            box_muller(block, fractions);
        });
    });
}

/// `fractions` continue the radius words below their last bit.
#[inline(always)]
fn box_muller([radii, angles]: &mut Block, fractions: [f32; PAIRS]) {
    for pair in 0..PAIRS {
        let uniform = (radii[pair] as f32 + fractions[pair]) * UNIT;
        let radius = (-2.0 * log::<false>(uniform)).sqrt();
        let angle = angles[pair].cast_signed() as f32 * (TAU * UNIT);
        radii[pair] = (radius * cos::<false>(angle)).to_bits();
        angles[pair] = (radius * sin::<false>(angle)).to_bits();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Result;
    use crate::runtime::{Device, Program, Store};

    /// The nonce and block 1 of section 2.3.2 of RFC 8439, whose key is the bytes 0 to 31.
    const RFC_NONCE: Nonce = [0x0900_0000, 0x4a00_0000, 0];
    #[rustfmt::skip]
    const RFC_BLOCK: Block = [
        [0xe4e7f110, 0x15593bd1, 0x1fdd0f50, 0xc47120a3, 0xc7f4d1c7, 0x0368c033, 0x9aaa2204, 0x4e6cd4c3],
        [0x466482d2, 0x09aa9f07, 0x05d7c214, 0xa2028bd9, 0xd19c12b5, 0xb94e16de, 0xe883d0cb, 0x4e3c50a2],
    ];
    /// Found by search: with that key, one of the first radius words is zero.
    const FAR_NONCE: Nonce = [0, 33_598_511, 0];
    const TAIL_NONCE: Nonce = [1, 2, 3];

    fn noise_is_box_muller_of_chacha20(device: Device) -> Result<()> {
        const BLOCKS: usize = 2 * CHUNK_BLOCKS + 3;
        let key: [u8; 32] = std::array::from_fn(|index| index as u8);
        let stream = |nonce| {
            let mut blocks = vec![Block::default(); BLOCKS];
            cipher(key, nonce).write_keystream(bytemuck::cast_slice_mut(&mut blocks));
            blocks
        };
        assert_eq!(stream(RFC_NONCE)[1], RFC_BLOCK);
        assert!(stream(FAR_NONCE).iter().any(|[radii, _]| radii.contains(&0)));

        for nonce in [RFC_NONCE, FAR_NONCE] {
            let mut program =
                Program::new(|_, [key]| [gaussian_blocks(key, [nonce, TAIL_NONCE], BLOCKS)]);
            let noise = program.run(&mut Store::new(device)?, key)?[0].to_vec::<f64>();
            let blocks = stream(nonce).into_iter().zip(stream(TAIL_NONCE));
            for (values, ([radii, angles], [high, low])) in noise.chunks(2 * PAIRS).zip(blocks) {
                for pair in 0..PAIRS {
                    let digits = [low[pair], high[pair], radii[pair]].map(f64::from);
                    let uniform =
                        digits.iter().fold(0.5, |rest, digit| (digit + rest) / 2f64.powi(32));
                    let (x, y) = (values[pair], values[PAIRS + pair]);
                    let recovered = (-(x * x + y * y) / 2.0).exp();
                    assert!((recovered / uniform - 1.0).abs() < 3e-5, "{recovered}, not {uniform}");
                    let angle = f64::from(angles[pair]) * std::f64::consts::TAU / 2f64.powi(32);
                    let radius = x.hypot(y);
                    assert!(
                        (x - radius * angle.cos()).hypot(y - radius * angle.sin()) <= 1e-6 * radius
                    );
                }
            }
        }
        Ok(())
    }

    #[test]
    fn on_the_cpu() -> Result<()> {
        noise_is_box_muller_of_chacha20(Device::Cpu)
    }

    #[test]
    #[ignore = "needs a GPU or the simulator: run scripts/test"]
    fn on_cuda() -> Result<()> {
        noise_is_box_muller_of_chacha20(Device::Cuda(0))
    }
}
