//! Numbers that are an image, as a PNG inside the page.

use std::io::Write;

use base64::Engine;
use flate2::write::ZlibEncoder;
use flate2::{Compression, Crc};

/// Longer sides are averaged down to this at most.
const MAX_SIDE: usize = 192;
const MIN_SIDE: usize = 4;
/// A flat row shorter than this is more likely features.
const MIN_FLAT_SIDE: usize = 8;

/// How to find a pixel among an example's numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Layout {
    pub height: usize,
    pub width: usize,
    /// 1 or 3. Of any other number, the first three of four or the very first are shown.
    colours: usize,
    pixel_stride: usize,
    colour_stride: usize,
}

impl Layout {
    /// The image that examples of this shape are, judging a flat row by these `values`.
    pub fn of(shape: &[usize], values: &[f64]) -> Option<Self> {
        let long: Vec<_> = shape.iter().copied().filter(|&extent| extent > 1).collect();
        let colours = |channels| if channels == 3 || channels == 4 { 3 } else { 1 };
        let first = |channels, height, width| {
            let colours = colours(channels);
            Self { height, width, colours, pixel_stride: 1, colour_stride: height * width }
        };
        let last = |channels, height, width| Self {
            pixel_stride: channels,
            colour_stride: 1,
            ..first(channels, height, width)
        };
        let side = |len: usize, channels: usize| {
            let side = (len / channels).isqrt();
            (side >= MIN_FLAT_SIDE && channels * side * side == len).then_some(side)
        };
        let is_image =
            |channels, height: usize, width| channels <= 4 && height.min(width) >= MIN_SIDE;
        match long[..] {
            [h, w] if is_image(1, h, w) => Some(first(1, h, w)),
            [c, h, w] if is_image(c, h, w) => Some(first(c, h, w)),
            [h, w, c] if is_image(c, h, w) => Some(last(c, h, w)),
            [len] => side(len, 1).map(|side| first(1, side, side)).or_else(|| {
                let side = side(len, 3)?;
                let both = [first(3, side, side), last(3, side, side)];
                both.into_iter().min_by(|a, b| a.roughness(values).total_cmp(&b.roughness(values)))
            }),
            _ => None,
        }
    }

    fn at(self, row: usize, column: usize, colour: usize) -> usize {
        (row * self.width + column) * self.pixel_stride + colour * self.colour_stride
    }

    /// How much each pixel differs from the one above it, and each colour from the one before.
    fn roughness(self, values: &[f64]) -> f64 {
        let pixels = (1..self.height).flat_map(|row| (0..self.width).map(move |at| (row, at)));
        let differences = pixels.map(|(row, column)| {
            let own = values[self.at(row, column, 1)];
            let others = [self.at(row - 1, column, 1), self.at(row, column, 0)];
            others.map(|other| (own - values[other]).abs()).iter().sum::<f64>()
        });
        differences.filter(|difference| difference.is_finite()).sum()
    }

    /// A `data:` address. `range` is the values of black and of white.
    pub fn png(self, values: &[f64], (black, white): (f64, f64)) -> String {
        let step = self.height.max(self.width).div_ceil(MAX_SIDE);
        let (height, width) = (self.height.div_ceil(step), self.width.div_ceil(step));
        let span = |at: usize, extent: usize| at * step..extent.min((at + 1) * step);
        let mut lines = Vec::new();
        for row in 0..height {
            // Each line begins with its filter, which is none.
            lines.push(0);
            for (column, colour) in
                (0..width * self.colours).map(|at| (at / self.colours, at % self.colours))
            {
                let (rows, columns) = (span(row, self.height), span(column, self.width));
                let count = (rows.len() * columns.len()) as f64;
                let block = rows.flat_map(|row| columns.clone().map(move |column| (row, column)));
                let sum: f64 =
                    block.map(|(row, column)| values[self.at(row, column, colour)]).sum();
                lines.push((255.0 * (sum / count - black) / (white - black)).round() as u8);
            }
        }
        let png = encode(width as u32, height as u32, self.colours == 3, &lines);
        format!("data:image/png;base64,{}", base64::prelude::BASE64_STANDARD.encode(png))
    }
}

fn encode(width: u32, height: u32, is_colour: bool, lines: &[u8]) -> Vec<u8> {
    let mut deflated = ZlibEncoder::new(Vec::new(), Compression::default());
    let pixels = deflated.write_all(lines).and_then(|()| deflated.finish());
    let format = [8, if is_colour { 2 } else { 0 }, 0, 0, 0];
    let header = [&width.to_be_bytes()[..], &height.to_be_bytes(), &format].concat();
    let chunks = [
        (b"IHDR", header),
        (b"IDAT", pixels.expect("memory takes any write")),
        (b"IEND", Vec::new()),
    ];

    let mut png = b"\x89PNG\r\n\x1a\n".to_vec();
    for (kind, body) in chunks {
        let (mut checksum, len) = (Crc::new(), (body.len() as u32).to_be_bytes());
        checksum.update(kind);
        checksum.update(&body);
        png.extend([&len[..], kind, &body, &checksum.sum().to_be_bytes()].concat());
    }
    png
}
