//! The loader of `examples/load_weights`, on models that are made here. `tests/scripts/load-models` takes real ones.

#[path = "../../examples/load_weights/checkpoint.rs"]
mod checkpoint;
#[path = "../../examples/load_weights/folder.rs"]
mod folder;
#[path = "../../examples/load_weights/load.rs"]
mod load;
#[path = "../../examples/load_weights/verify.rs"]
mod verify;

use std::path::Path;

use megablock::gpu::{Gpu, Vendor};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::direct::confirming;
use crate::rig::{direct, random_bytes, staged};
use crate::support::child::isolated;
use crate::support::files::folder;
use crate::support::kernel::status;
use crate::support::{KIB, MIB, stand_in};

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

            let mut loaded = load::to_host(&shards, &load::pools_for(&shards).unwrap(), drop).unwrap();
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
        (edited("tensors.0", "tensors.9"), "lacks the tensor b.safetensors.0"),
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
    let error = load::to_host(&shards, &load::pools_for(&shards).unwrap(), drop).err().unwrap();
    assert!(error.to_string().contains("has been cut"), "{error}");
}

/// Writes a shard of zeroes that takes no room on the disk, and returns its tensors' names.
fn write_sparse(folder: &Path, shard: &str, prefix: &str, lengths: &[usize]) -> Vec<String> {
    let (mut header, mut end) = (serde_json::Map::new(), 0);
    for (index, &len) in lengths.iter().enumerate() {
        let info = serde_json::json!({ "dtype": "U8", "shape": [len], "data_offsets": [end, end + len] });
        header.insert(format!("{prefix}{index}"), info);
        end += len;
    }
    let text = serde_json::to_vec(&header).unwrap();
    let start = [&(text.len() as u64).to_le_bytes(), &text[..]].concat();
    std::fs::write(folder.join(shard), &start).unwrap();
    let file = std::fs::File::options().write(true).open(folder.join(shard)).unwrap();
    file.set_len((start.len() + end) as u64).unwrap();
    header.keys().cloned().collect()
}

/// Writes a model of sparse shards, and returns the most memory that loading it may take.
fn write_sparse_model(folder: &Path, shards: &[Vec<usize>]) -> usize {
    let mut homes = serde_json::Map::new();
    for (index, lengths) in shards.iter().enumerate() {
        let shard = format!("{index}.safetensors");
        let names = write_sparse(folder, &shard, &format!("{index}."), lengths);
        homes.extend(names.into_iter().map(|name| (name, shard.as_str().into())));
    }
    std::fs::write(folder.join(INDEX), serde_json::json!({ "weight_map": homes }).to_string()).unwrap();
    shards.iter().flatten().sum::<usize>() / 100 * 105 + 32 * MIB
}

fn gpt2_layers(count: usize) -> Vec<usize> {
    [6912, 9, 2304, 3, 9216, 12, 9216, 3, 0].map(|count| count * KIB).repeat(count)
}

#[test]
fn loading_to_the_host_takes_little_more_than_the_model() {
    let many_small_shards = vec![vec![2 * MIB + 1, 0]; 40];
    let long_tensors = vec![vec![1, 1030 * MIB], vec![200 * MIB]];
    for lengths in [vec![gpt2_layers(4)], many_small_shards, long_tensors] {
        isolated().run(|| {
            let (folder, before) = (folder(), status("VmRSS:"));
            let most = write_sparse_model(folder.path(), &lengths);
            let shards = checkpoint::open(folder.path()).unwrap();
            let loaded = load::to_host(&shards, &load::pools_for(&shards).unwrap(), drop).unwrap();
            assert_eq!(loaded.transfer.bytes, lengths.iter().flatten().sum::<usize>());
            let peak = status("VmHWM:") - before;
            assert!(peak <= most, "{} MiB, and not {}", peak / MIB, most / MIB);
        });
    }
}

/// The stand-in's GPU memory is the process's own, so this counts the GPU and the host together.
#[test]
fn loading_to_a_gpu_takes_little_more_than_the_model() {
    for (&vendor, options) in Vendor::ALL.iter().flat_map(|vendor| [(vendor, direct()), (vendor, staged())]) {
        confirming(stand_in::with(vendor)).run(|| {
            let (folder, before) = (folder(), status("VmRSS:"));
            let most = write_sparse_model(folder.path(), &[[vec![700 * KIB; 60], gpt2_layers(2)].concat()]);
            let shards = checkpoint::open(folder.path()).unwrap();
            let gpu = load::gpu_for(&shards).open(0).unwrap();
            let loaded = load::to_gpu(&shards, &gpu, &options, drop).unwrap();
            let peak = status("VmHWM:") - before;
            assert!(peak <= most, "{} MiB, and not {}", peak / MIB, most / MIB);
            // A driver rounds each allocation up, so the tensors must share few.
            let starts = || loaded.tensors.values().map(|buf| buf.address());
            assert!(starts().max().unwrap() - starts().min().unwrap() < loaded.transfer.bytes as u64 + 4096);
        });
    }
}

/// Each tensor that the path has, with the name of the file that it is read from.
fn homes(path: &Path) -> Result<Vec<String>, String> {
    let shards = checkpoint::open(path).map_err(|error| error.to_string())?;
    let loaded = load::to_host(&shards, &load::pools_for(&shards).unwrap(), drop).unwrap();
    verify::on_host(&shards, &loaded.tensors).unwrap();
    let of_shard = |shard: &checkpoint::Shard| {
        let file = shard.file.path().file_stem().unwrap().display();
        Vec::from_iter(shard.tensors.iter().map(|tensor| format!("{} in {file}", tensor.name)))
    };
    Ok(shards.iter().flat_map(of_shard).collect())
}

fn write_index(path: &Path, homes: &[(&str, &str)]) {
    let homes = homes.iter().map(|&(tensor, shard)| (tensor.into(), format!("{shard}.safetensors").into()));
    let index = serde_json::json!({ "weight_map": serde_json::Map::from_iter(homes) });
    std::fs::write(path, index.to_string()).unwrap();
}

#[test]
fn the_shards_say_which_tensors_there_are_and_the_index_settles_doubles() {
    let folder = folder();
    std::fs::create_dir(folder.path().join("sub")).unwrap();
    write_sparse(folder.path(), "a.safetensors", "x", &[1, 2]);
    write_sparse(folder.path(), "sub/b.safetensors", "y", &[3]);
    write_sparse(folder.path(), "c.safetensors", "x", &[4]);
    let with = |index: &[(&str, &str)]| {
        write_index(&folder.path().join(INDEX), index);
        homes(folder.path())
    };
    assert_eq!(with(&[("x0", "a")]).unwrap(), ["x0 in a", "x1 in a"]);
    assert_eq!(with(&[("x0", "a"), ("x1", "./a")]).unwrap(), ["x0 in a", "x1 in a"]);
    assert_eq!(with(&[("x0", "sub/b"), ("y0", "a")]).unwrap(), ["x0 in a", "x1 in a", "y0 in b"]);
    assert_eq!(with(&[("x0", "c"), ("x1", "a")]).unwrap(), ["x1 in a", "x0 in c"]);
    for (index, words) in
        [(&[("x1", "a"), ("y0", "c")][..], "both have the tensor x0"), (&[], "names no shard")]
    {
        let error = with(index).unwrap_err();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn an_index_is_known_by_its_contents() {
    let folder = folder();
    write_sparse(folder.path(), "one.safetensors", "x", &[1]);
    write_index(&folder.path().join("INDEX"), &[("x0", "one")]);
    assert_eq!(homes(&folder.path().join("INDEX")).unwrap(), ["x0 in one"]);
}

#[test]
fn a_folder_gives_the_model_that_transformers_or_diffusers_would_take_or_says_why_not() {
    const SHARD: &str = "m-00001-of-00001";
    // Every index names `SHARD`, and every file has one tensor.
    let cases: [(&[&str], Result<&str, &str>); 15] = [
        (&["model.safetensors.index.fp16.json"], Ok(SHARD)),
        (&["diffusion_pytorch_model.safetensors.index.json"], Ok(SHARD)),
        (&["diffusion_pytorch_model.safetensors.fp16.index.json"], Ok(SHARD)),
        (&["weights.json"], Ok(SHARD)),
        (&["weights.index.json", "._weights.safetensors"], Ok(SHARD)),
        (&[INDEX, "model.safetensors.index.fp16.json", "consolidated.safetensors"], Ok(SHARD)),
        (&[INDEX, "model.safetensors"], Ok("model")),
        (&["model.fp16.safetensors", "pytorch_model.bin.index.json"], Ok("model.fp16")),
        (&["diffusion_pytorch_model.safetensors", "ema.safetensors"], Ok("diffusion_pytorch_model")),
        (&["config.json", "chosen.safetensors", "model.safetensors"], Ok("chosen")),
        (
            &["model.safetensors.index.fp16.json", "model.bf16.safetensors"],
            Err("model.bf16.safetensors, model"),
        ),
        (&["m-00001-of-00002.safetensors"], Err("no index")),
        (&["pytorch_model.bin.index.json"], Err("no .safetensors file")),
        (&["unet/diffusion_pytorch_model.safetensors"], Err("unet")),
        (&[], Err("no .safetensors file")),
    ];
    for (names, expected) in cases {
        let folder = folder();
        for name in names {
            let path = folder.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            if name.ends_with(".safetensors") {
                write_sparse(folder.path(), name, "x", &[1]);
            } else if *name == "config.json" {
                std::fs::write(path, r#"{"transformers_weights": "chosen.safetensors"}"#).unwrap();
            } else if name.contains(".bin.") {
                std::fs::write(path, r#"{"weight_map": {"x0": "pytorch_model-00001-of-00001.bin"}}"#)
                    .unwrap();
            } else {
                write_sparse(folder.path(), &format!("{SHARD}.safetensors"), "x", &[1]);
                write_index(&path, &[("x0", SHARD)]);
            }
        }
        match (homes(folder.path()), expected) {
            (Ok(found), Ok(file)) => assert_eq!(found, [format!("x0 in {file}")], "{names:?}"),
            (Err(error), Err(words)) => assert!(error.contains(words), "{names:?}: {error}"),
            (found, _) => panic!("{names:?}: {found:?}"),
        }
    }
}
