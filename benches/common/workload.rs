//! The models and tasks of `peers.py`.

use pergrad::nn::{BatchNorm, Conv, LayerNorm, Linear};
use pergrad::{Array, AttentionMask, Init, Program, Result, Sliding, Store, Tensor, Variable};

pub const WORKLOADS: [&str; 3] = ["mlp", "cnn", "gpt"];
pub const TASKS: [&str; 4] = ["step", "norms", "clipped-sum", "grads"];

/// The loss of each example.
type Losses = dyn for<'g> Fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g> + Send + Sync;

pub struct Workload {
    pub parameters: Vec<Variable>,
    pub losses: Box<Losses>,
    pub batch: [Array; 2],
}

impl Workload {
    /// Adds one of [`WORKLOADS`] to an empty store, with `scale` times its usual batch.
    pub fn new(name: &str, store: &mut Store, scale: usize) -> Result<Self> {
        let mut random = fastrand::Rng::with_seed(0);
        let mut integers = |shape: &[usize], below: usize| {
            let values: Vec<_> =
                (0..shape.iter().product()).map(|_| random.i64(0..below as i64)).collect();
            Array::new(shape, &values)
        };
        let mut images = |shape: &[usize]| -> Result<_> {
            let pixels =
                integers(shape, 256)?.to_vec::<f32>().into_iter().map(|x| (x - 127.5) / 74.0);
            Ok([Array::new(shape, &pixels.collect::<Vec<_>>())?, integers(&shape[..1], 10)?])
        };
        let batch = match name {
            "mlp" => images(&[256 * scale, 784])?,
            "cnn" => images(&[256 * scale, 1, 28, 28])?,
            _ => {
                let shape = [16 * scale, SEQUENCE];
                [integers(&shape, VOCABULARY)?, integers(&shape, VOCABULARY)?]
            }
        };
        Self::with_batch(name, store, batch)
    }

    /// As [`new`](Self::new), or for `resnet18`, with this batch.
    pub fn with_batch(name: &str, store: &mut Store, batch: [Array; 2]) -> Result<Self> {
        let losses = match name {
            "mlp" => mlp(store)?,
            "cnn" => cnn(store)?,
            "resnet18" => resnet18(store)?,
            _ => gpt(store, batch[0].shape()[1])?,
        };
        Ok(Self { parameters: store.parameters(), losses, batch })
    }

    /// One of [`TASKS`]. As in `peers.py`, a step is the gradient of the summed loss, with no update.
    pub fn program<'a>(&'a self, task: &'a str) -> Program<'a, Vec<Array>> {
        Program::dynamic(move |g, batch| {
            let loss = |[x, y]: [_; 2]| (self.losses)(x, y).sum();
            let each = || g.per_example(&self.parameters, [batch[0], batch[1]], loss);
            match task {
                "step" => loss([batch[0], batch[1]]).grad(&self.parameters),
                "norms" => vec![each().norms()],
                "clipped-sum" => each().clipped_sum(1.0),
                _ => {
                    let each = each();
                    self.parameters.iter().map(|&parameter| each.dense(parameter)).collect()
                }
            }
        })
    }
}

fn mlp(store: &mut Store) -> Result<Box<Losses>> {
    let fc1 = Linear::new(store, "fc1", 784, 1024)?;
    let fc2 = Linear::new(store, "fc2", 1024, 1024)?;
    let fc3 = Linear::new(store, "fc3", 1024, 10)?;
    Ok(Box::new(move |x, y| {
        fc3.forward(fc2.forward(fc1.forward(x).relu()).relu()).cross_entropy(y)
    }))
}

fn cnn(store: &mut Store) -> Result<Box<Losses>> {
    let conv1 = Conv::with_kernel([8, 8]).stride(2).padding(3).build(store, "conv1", 1, 16)?;
    let conv2 = Conv::with_kernel([4, 4]).stride(2).build(store, "conv2", 16, 32)?;
    let fc1 = Linear::new(store, "fc1", 512, 32)?;
    let fc2 = Linear::new(store, "fc2", 32, 10)?;
    Ok(Box::new(move |mut x, y| {
        for conv in [&conv1, &conv2] {
            x = conv.forward(x).relu().max_pool(2, &Sliding::new().stride(1));
        }
        fc2.forward(fc1.forward(x.flatten(1)).relu()).cross_entropy(y)
    }))
}

/// torchvision's network, in evaluation mode.
fn resnet18(store: &mut Store) -> Result<Box<Losses>> {
    let stem = Normed::new(store, ["conv1", "bn1"], [3, 64], 7, 2)?;
    let mut blocks = Vec::new();
    for index in 0..8 {
        let (to, widens) = (64 << (index / 2), index > 0 && index % 2 == 0);
        let (from, stride) = if widens { (to / 2, 2) } else { (to, 1) };
        let mut layer = |names: [&str; 2], from, taps, stride| {
            let [conv, norm] =
                names.map(|name| format!("layer{}.{}.{name}", index / 2 + 1, index % 2));
            Normed::new(store, [&conv, &norm], [from, to], taps, stride)
        };
        let first = layer(["conv1", "bn1"], from, 3, stride)?;
        let second = layer(["conv2", "bn2"], to, 3, 1)?;
        let shortcut = widens.then(|| layer(["downsample.0", "downsample.1"], from, 1, stride));
        blocks.push((first, second, shortcut.transpose()?));
    }
    let fc = Linear::new(store, "fc", 512, 1000)?;
    Ok(Box::new(move |x, y| {
        let mut x = stem.forward(x).relu().max_pool(3, &Sliding::new().stride(2).padding(1));
        for (first, second, shortcut) in &blocks {
            let residual = second.forward(first.forward(x).relu());
            x = (residual + shortcut.as_ref().map_or(x, |layer| layer.forward(x))).relu();
        }
        fc.forward(x.flatten(2).mean_over(2)).cross_entropy(y)
    }))
}

/// A convolution and its normalisation.
struct Normed(Conv, BatchNorm);

impl Normed {
    fn new(
        store: &mut Store,
        [conv, norm]: [&str; 2],
        [from, to]: [usize; 2],
        taps: usize,
        stride: usize,
    ) -> Result<Self> {
        let options = Conv::with_kernel([taps; 2]).stride(stride).padding(taps / 2).bias(false);
        Ok(Self(options.build(store, conv, from, to)?, BatchNorm::new(store, norm, to)?))
    }

    fn forward<'g>(&self, x: Tensor<'g>) -> Tensor<'g> {
        self.1.forward(self.0.forward(x), false)
    }
}

const BLOCKS: usize = 4;
const WIDTH: usize = 256;
const HEADS: usize = 4;
const HIDDEN: usize = 1024;
const VOCABULARY: usize = 8192;
const SEQUENCE: usize = 64;

fn gpt(store: &mut Store, sequence: usize) -> Result<Box<Losses>> {
    let init = Init::Normal((WIDTH as f64).powf(-0.5));
    let token = store.parameter("token.weight", &[VOCABULARY, WIDTH], init)?;
    let position = store.parameter("position.weight", &[sequence, WIDTH], init)?;
    let blocks = (0..BLOCKS).map(|index| Block::new(store, index)).collect::<Result<Vec<_>>>()?;
    let norm = LayerNorm::new(store, "ln", WIDTH)?;
    Ok(Box::new(move |x, y| {
        let g = x.graph();
        let embedded = g.read(token).take(0, x) + g.read(position);
        let hidden = blocks.iter().fold(embedded, |hidden, block| block.forward(hidden));
        norm.forward(hidden).linear(g.read(token), None).cross_entropy(y).mean_over(1)
    }))
}

struct Block {
    ln1: LayerNorm,
    qkv: Linear,
    out: Linear,
    ln2: LayerNorm,
    up: Linear,
    down: Linear,
}

impl Block {
    fn new(store: &mut Store, index: usize) -> Result<Self> {
        let name = |layer| format!("{layer}_{index}");
        Ok(Self {
            ln1: LayerNorm::new(store, &name("ln1"), WIDTH)?,
            qkv: Linear::new(store, &name("qkv"), WIDTH, 3 * WIDTH)?,
            out: Linear::new(store, &name("out"), WIDTH, WIDTH)?,
            ln2: LayerNorm::new(store, &name("ln2"), WIDTH)?,
            up: Linear::new(store, &name("up"), WIDTH, HIDDEN)?,
            down: Linear::new(store, &name("down"), HIDDEN, WIDTH)?,
        })
    }

    fn forward<'g>(&self, x: Tensor<'g>) -> Tensor<'g> {
        let [batch, len, _] = x.dims();
        let heads = |x: Tensor<'g>| x.reshape([batch, len, HEADS, WIDTH / HEADS]).transpose(1, 2);
        let [q, k, v] = self.qkv.forward(self.ln1.forward(x)).chunks(-1).map(heads);
        let mixed = q.attention(k, v, AttentionMask::causal()).transpose(1, 2).flatten(2);
        let x = x + self.out.forward(mixed);
        x + self.down.forward(self.up.forward(self.ln2.forward(x)).gelu())
    }
}
