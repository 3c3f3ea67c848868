//! Finds a safetensors model's files, and where each tensor lies in them.

use std::collections::BTreeMap;
use std::error::Error;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use megablock::storage::DirectFile;
use safetensors::tensor::Metadata;

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;
const INDEX: &str = "model.safetensors.index.json";

pub struct Tensor {
    pub name: String,
    /// Its bytes in the file.
    pub range: Range<u64>,
}

impl Tensor {
    pub fn len(&self) -> usize {
        (self.range.end - self.range.start) as usize
    }
}

pub struct Shard {
    pub file: DirectFile,
    /// In the order of the file.
    pub tensors: Vec<Tensor>,
}

fn invalid<T>(path: &Path, problem: impl std::fmt::Display) -> Result<T> {
    Err(format!("cannot load {}: {problem}", path.display()).into())
}

impl Shard {
    /// A file is 8 bytes of length, a header of JSON that long, and the tensors.
    fn open(path: &Path) -> Result<Self> {
        let (file, mut start) = (DirectFile::open(path)?, [0; 9]);
        let (size, cut) = (file.size()?, "it is truncated, so download it again");
        if file.read_at(&mut start, 0)?.bytes < start.len() {
            return invalid(path, format_args!("it has only {size} bytes; {cut}"));
        }
        let [len @ .., first] = start;
        let header_len = u64::from_le_bytes(len);
        if start.starts_with(b"version h") {
            return invalid(path, "it is a Git LFS pointer; run `git lfs pull`");
        } else if header_len > MAX_HEADER || !(first == b'{' || first.is_ascii_whitespace()) {
            return invalid(path, "it is not a safetensors file");
        } else if 8 + header_len > size {
            return invalid(
                path,
                format_args!("its header needs {} bytes and it has {size}; {cut}", 8 + header_len),
            );
        }
        let (mut header, data) = (vec![0; header_len as usize], 8 + header_len);
        file.read_exact_at(&mut header, 8)?;
        // This also checks that the tensors follow each other, and that each has the size of its shape.
        let metadata: Metadata = serde_json::from_slice(&header)
            .or_else(|error| invalid(path, format_args!("its header is invalid: {error}")))?;
        let needed = data.saturating_add(metadata.data_len() as u64);
        if needed != size {
            let verdict = if needed > size { cut } else { "the rest belongs to no tensor" };
            return invalid(
                path,
                format_args!("its header describes {needed} bytes and it has {size}; {verdict}"),
            );
        }
        let mut tensors = Vec::from_iter(metadata.tensors().into_iter().map(|(name, info)| Tensor {
            name,
            range: data + info.data_offsets.0 as u64..data + info.data_offsets.1 as u64,
        }));
        tensors.sort_by_key(|tensor| (tensor.range.start, tensor.range.end));
        Ok(Self { file, tensors })
    }
}

/// Opens the shards that an index names, and checks that the two agree.
fn open_sharded(path: &Path) -> Result<Vec<Shard>> {
    let parse = || -> Result<BTreeMap<String, PathBuf>> {
        let text = std::fs::read_to_string(path)?;
        let index: serde_json::Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        Ok(serde_json::from_value(index.get("weight_map").ok_or("it has no weight_map")?.clone())?)
    };
    let mut homes = parse().or_else(|error| invalid(path, error))?;
    let mut shards = Vec::new();
    for name in std::collections::BTreeSet::from_iter(homes.values().cloned()) {
        if name.file_name() != Some(name.as_os_str()) {
            return invalid(path, format_args!("the shard {name:?} is not a file beside it"));
        }
        let shard = Shard::open(&path.with_file_name(&name))?;
        if let Some(stray) =
            shard.tensors.iter().find(|tensor| homes.remove(&tensor.name).as_ref() != Some(&name))
        {
            return invalid(
                path,
                format_args!("{name:?} has the tensor {}, which the index does not put there", stray.name),
            );
        }
        shards.push(shard);
    }
    match homes.first_key_value() {
        Some((tensor, name)) => invalid(path, format_args!("{name:?} lacks the tensor {tensor}")),
        None => Ok(shards),
    }
}

/// Opens a `.safetensors` file, the `.json` index of a sharded model, or a folder that has either.
pub fn open(path: &Path) -> Result<Vec<Shard>> {
    if path.is_dir() {
        let index = path.join(INDEX);
        open(&if index.exists() { index } else { path.join("model.safetensors") })
    } else if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
        open_sharded(path)
    } else {
        Ok(vec![Shard::open(path)?])
    }
}
