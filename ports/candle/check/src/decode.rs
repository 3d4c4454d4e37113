//! candle-transformers' Llama with random weights, decoding with a growing KV cache.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::Result;
use candle_core::{D, DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Config, Llama};

use crate::Size;
use crate::worker::{Outcome, Runner};

const PROMPT: [u32; 8] = [1, 17, 42, 7, 99, 3, 64, 21];

pub struct Decoder {
    model: Llama,
    config: Config,
    tokens: usize,
}

impl Decoder {
    pub fn new(device: &Device, size: Size) -> Result<Self> {
        let (layers, width, heads, vocabulary, tokens) = match size {
            Size::Full => (8, 1024, 16, 32_000, 200),
            Size::Small => (2, 32, 2, 128, 8),
        };
        let config = Config {
            hidden_size: width,
            intermediate_size: width * 11 / 4,
            vocab_size: vocabulary,
            num_hidden_layers: layers,
            num_attention_heads: heads,
            num_key_value_heads: heads,
            max_position_embeddings: 256,
            ..Config::config_7b_v2(false)
        };
        let weights = VarBuilder::from_tensors(random_weights(&config)?, DType::BF16, device);
        Ok(Self { model: Llama::load(weights, &config)?, config, tokens })
    }

    /// Reads the prompt, and then times the greedy choice of each further token.
    pub fn run(&self, runner: &Runner) -> Result<Outcome> {
        let device = &runner.device;
        let mut cache = Cache::new(true, DType::BF16, &self.config, device)?;
        let mut logits = self.model.forward(&Tensor::new(&[PROMPT], device)?, 0, &mut cache)?;
        let choose = |logits: &Tensor| logits.squeeze(0)?.argmax(D::Minus1)?.to_scalar::<u32>();
        let (mut token, mut tokens) = (choose(&logits)?, Vec::new());
        let start = Instant::now();
        for position in (PROMPT.len()..).take(self.tokens) {
            let input = Tensor::new(&[[token]], device)?;
            logits = runner.step(|| self.model.forward(&input, position, &mut cache))?;
            token = choose(&logits)?;
            tokens.push(token);
        }
        let micros = start.elapsed().as_secs_f64() * 1e6 / self.tokens as f64;
        let values = logits.squeeze(0)?.to_vec1()?.into_iter().map(f32::to_bits).collect();
        Ok(Outcome { micros, tokens, values, ..Outcome::default() })
    }
}

/// The same in every process, and scaled so that each layer keeps the size of its input.
fn random_weights(config: &Config) -> Result<HashMap<String, Tensor>> {
    let (width, inner, vocabulary) =
        (config.hidden_size, config.intermediate_size, config.vocab_size);
    let mut matrices = vec![
        ("model.embed_tokens".to_owned(), vocabulary, width),
        ("lm_head".to_owned(), vocabulary, width),
    ];
    let mut norms = vec!["model.norm".to_owned()];
    for layer in 0..config.num_hidden_layers {
        let name = |part: &str| format!("model.layers.{layer}.{part}");
        matrices.extend(
            ["q", "k", "v", "o"]
                .map(|which| (name(&format!("self_attn.{which}_proj")), width, width)),
        );
        matrices
            .extend(["gate", "up"].map(|which| (name(&format!("mlp.{which}_proj")), inner, width)));
        matrices.push((name("mlp.down_proj"), width, inner));
        norms.extend(["input_layernorm", "post_attention_layernorm"].map(name));
    }
    let (mut random, mut weights) = (fastrand::Rng::with_seed(1), HashMap::new());
    for (name, rows, columns) in matrices {
        let scale = (12.0 / columns as f32).sqrt();
        let values = Vec::from_iter((0..rows * columns).map(|_| (random.f32() - 0.5) * scale));
        let matrix =
            Tensor::from_vec(values, (rows, columns), &Device::Cpu)?.to_dtype(DType::BF16)?;
        weights.insert(name + ".weight", matrix);
    }
    for name in norms {
        weights.insert(name + ".weight", Tensor::ones(width, DType::BF16, &Device::Cpu)?);
    }
    Ok(weights)
}
