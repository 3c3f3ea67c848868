//! The loader of `examples/load_weights`, on models that are made here. `tests/gpu/load-models` takes real ones.

#[path = "../../examples/load_weights/checkpoint.rs"]
mod checkpoint;
#[path = "../../examples/load_weights/load.rs"]
mod load;
#[path = "../../examples/load_weights/verify.rs"]
mod verify;

use std::path::Path;

use megablock::gpu::{Gpu, Vendor};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::direct::confirming;
use crate::rig::{direct, random_bytes};
use crate::support::files::folder;
use crate::support::stand_in;

const INDEX: &str = "model.safetensors.index.json";

/// Writes a model of two shards, and returns its index.
fn write_model(folder: &Path) -> String {
    let mut homes = serde_json::Map::new();
    for (shard, lengths) in
        [("a.safetensors", [0, 1, 1536, 1_500_001]), ("b.safetensors", [77, 0, 4096, 99_999])]
    {
        let tensors = Vec::from_iter(
            (0..).zip(lengths).map(|(seed, len)| (format!("{shard}.{seed}"), random_bytes(seed, len))),
        );
        let views = tensors
            .iter()
            .map(|(name, bytes)| (name, TensorView::new(Dtype::U8, vec![bytes.len()], bytes).unwrap()));
        std::fs::write(folder.join(shard), safetensors::serialize(views, None).unwrap()).unwrap();
        homes.extend(tensors.into_iter().map(|(name, _)| (name, shard.into())));
    }
    let index = serde_json::json!({ "metadata": {}, "weight_map": homes }).to_string();
    std::fs::write(folder.join(INDEX), &index).unwrap();
    index
}

#[test]
fn a_sharded_model_arrives_whole_and_direct() {
    for &vendor in Vendor::ALL {
        confirming(stand_in::with(vendor)).run(|| {
            let (folder, gpu, mut shown) = (folder(), Gpu::open(0).unwrap(), 0);
            write_model(folder.path());
            let shards = checkpoint::open(folder.path()).unwrap();
            let mut loaded = load::to_gpu(&shards, &gpu, &direct(), |bytes| shown += bytes as usize).unwrap();
            verify::on_gpu(&shards, &gpu, &loaded.tensors).unwrap();
            assert!(
                loaded.transfer.direct * 100 >= shown * 99 && loaded.transfer.bytes == shown,
                "{}",
                loaded.transfer
            );
            assert!(loaded.disk_bytes <= shards.iter().map(|shard| shard.file.size().unwrap()).sum());
            loaded.tensors.insert("b.safetensors.2".into(), gpu.alloc(4096).unwrap());
            assert!(verify::on_gpu(&shards, &gpu, &loaded.tensors).is_err());

            let mut loaded = load::to_host(&shards, &load::pool_for(&shards).unwrap(), drop).unwrap();
            verify::on_host(&shards, &loaded.tensors).unwrap();
            assert_eq!(
                (loaded.transfer.bytes, loaded.transfer.bounced + loaded.transfer.buffered),
                (shown, 0)
            );
            loaded.tensors.insert("b.safetensors.2".into(), Vec::new());
            assert!(verify::on_host(&shards, &loaded.tensors).is_err());
        });
    }
}

#[test]
fn a_damaged_model_gets_an_error_that_names_the_file_and_the_cause() {
    let folder = folder();
    let index = write_model(folder.path());
    let shard = std::fs::read(folder.path().join("b.safetensors")).unwrap();
    let edited = |from: &str, to: &str| {
        let at = shard.windows(from.len()).position(|bytes| bytes == from.as_bytes()).unwrap();
        [&shard[..at], to.as_bytes(), &shard[at + to.len()..]].concat()
    };
    let in_shard = [
        (Vec::new(), "only 0 bytes"),
        (shard[..50].to_vec(), "truncated"),
        (shard[..shard.len() - 1].to_vec(), "truncated"),
        ([&shard[..], b"x"].concat(), "belongs to no tensor"),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "git lfs pull"),
        (b"<!DOCTYPE html><html>".to_vec(), "not a safetensors file"),
        ([&[0xff; 8], &shard[8..]].concat(), "not a safetensors file"),
        (edited("[77]", "[78]"), "header is invalid"),
        (edited("[0,77]", "[1,78]"), "header is invalid"),
        (edited("\"U8\"", "\"X8\""), "header is invalid"),
        (edited("tensors.0", "tensors.9"), "which the index does not put there"),
    ];
    let in_index = [
        (index.replace("weight_map", "weights"), "no weight_map"),
        (index[..40].into(), "EOF"),
        (index.replace(":\"b.", ":\"../b."), "not a file beside it"),
        (
            index.replace("\"a.safetensors.0\"", "\"new\":\"a.safetensors\",\"a.safetensors.0\""),
            "lacks the tensor new",
        ),
        (index.replace(":\"b.", ":\"c."), "No such file"),
    ];
    let cases = in_shard.map(|(bytes, words)| ("b.safetensors", bytes, words));
    for (name, bytes, words) in
        cases.into_iter().chain(in_index.map(|(text, words)| (INDEX, text.into(), words)))
    {
        let (path, sound) = (folder.path().join(name), if name == INDEX { index.as_bytes() } else { &shard });
        std::fs::write(&path, bytes).unwrap();
        let error = checkpoint::open(folder.path()).err().expect(words).to_string();
        assert!(error.contains(words) && error.contains(".safetensors"), "{words}: {error}");
        std::fs::write(&path, sound).unwrap();
    }
    std::fs::write(folder.path().join(INDEX), format!("\u{feff}{index}\r\n")).unwrap();
    let shards = checkpoint::open(&folder.path().join(INDEX)).unwrap();
    std::fs::write(folder.path().join("b.safetensors"), &shard[..5000]).unwrap();
    let error = load::to_host(&shards, &load::pool_for(&shards).unwrap(), drop).err().unwrap();
    assert!(error.to_string().contains("has been cut"), "{error}");
}
