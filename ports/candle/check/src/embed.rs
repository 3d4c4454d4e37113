//! candle-transformers' BERT with the weights of all-MiniLM-L6-v2, embedding one sentence at a time.

use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Error, Result};
use candle_core::{DType, Device, Tensor, safetensors};
use candle_nn::VarBuilder;
use candle_transformers::models::bert::{BertModel, Config};
use tokenizers::Tokenizer;

use crate::Size;
use crate::worker::{Outcome, Runner};

const TEXT: &str = "A ferry leaves the harbour every morning at six, and by the time that it reaches the island the bakery has \
    sold its first loaves. Most passengers work at the observatory on the northern ridge, where a small telescope has measured \
    the brightness of the same forty stars for more than thirty years, through fog, storms and two changes of government.";
const SENTENCES: usize = 100;
const WEIGHTS: &str = "model.safetensors";
const WORDS: &str = "embeddings.word_embeddings.weight";

pub struct Embedder {
    model: BertModel,
    sentences: Vec<Vec<u32>>,
}

/// Returns the tokens of excerpts of 3 to 42 words, whose lengths are in no order.
fn sentences(model: &Path) -> Result<Vec<Vec<u32>>> {
    let mut tokenizer =
        Tokenizer::from_file(model.join("tokenizer.json")).map_err(Error::from_boxed)?;
    tokenizer.with_padding(None);
    let words = Vec::from_iter(TEXT.split_whitespace());
    let encode = |index: usize| {
        let excerpt = words[index % 13..][..3 + index * 17 % 40].join(" ");
        Ok(tokenizer.encode(excerpt, true).map_err(Error::from_boxed)?.get_ids().to_vec())
    };
    (0..SENTENCES).map(encode).collect()
}

/// Writes the model in 16 bits, with zeros for the words that no sentence has, so that it compresses to a quarter.
pub fn trim_model(from: &Path, to: &Path) -> Result<()> {
    let mut weights = safetensors::load(from.join(WEIGHTS), &Device::Cpu)?;
    let words = weights.get_mut(WORDS).context("the model has no word embeddings")?;
    let mut is_used = vec![0u8; words.dim(0)?];
    sentences(from)?.into_iter().flatten().for_each(|token| is_used[token as usize] = 1);
    let is_used = Tensor::new(is_used, &Device::Cpu)?.unsqueeze(1)?.broadcast_as(words.shape())?;
    *words = is_used.where_cond(words, &words.zeros_like()?)?;
    for tensor in weights.values_mut().filter(|tensor| tensor.dtype().is_float()) {
        *tensor = tensor.to_dtype(DType::F16)?;
    }
    fs::create_dir_all(to)?;
    ["config.json", "tokenizer.json"]
        .iter()
        .try_for_each(|name| fs::copy(from.join(name), to.join(name)).map(drop))?;
    Ok(safetensors::save(&weights, to.join(WEIGHTS))?)
}

impl Embedder {
    /// The model computes in 32 bits, as candle's own example does.
    pub fn new(device: &Device, model: &Path, size: Size) -> Result<Self> {
        let mut config: Config = serde_json::from_slice(&fs::read(model.join("config.json"))?)?;
        let mut sentences = sentences(model)?;
        if size == Size::Small {
            config.num_hidden_layers = 1;
            sentences.retain(|tokens| tokens.len() <= 8);
            sentences.truncate(4);
        }
        let mut weights = safetensors::load(model.join(WEIGHTS), &Device::Cpu)?;
        for tensor in weights.values_mut() {
            *tensor = tensor.to_dtype(DType::F32)?;
        }
        Ok(Self {
            model: BertModel::load(VarBuilder::from_tensors(weights, DType::F32, device), &config)?,
            sentences,
        })
    }

    /// Times each sentence from its tokens on the host to its embedding there.
    pub fn run(&self, runner: &Runner) -> Result<Outcome> {
        let (start, mut values) = (Instant::now(), Vec::new());
        for tokens in &self.sentences {
            let input = Tensor::new(&tokens[..], &runner.device)?.unsqueeze(0)?;
            let embedding =
                runner.step(|| self.model.forward(&input, &input.zeros_like()?, None)?.mean(1))?;
            values.extend(embedding.squeeze(0)?.to_vec1()?.into_iter().map(f32::to_bits));
        }
        let micros = start.elapsed().as_secs_f64() * 1e6 / self.sentences.len() as f64;
        Ok(Outcome { micros, values, ..Outcome::default() })
    }
}
