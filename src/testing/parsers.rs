//! Feeds each parser arbitrary bytes, and checks what must hold for any input.

use crate::settings::{nearest_name, parse_delay, parse_limit, parse_pages, parse_size, parse_switch};
use crate::sys::{cgroup, smaps, thp};

pub fn drive_settings(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let parse = |text: &str| {
        (parse_size(text), parse_pages(text), parse_switch(text), parse_limit(text), parse_delay(text))
    };
    assert!(nearest_name(bytes).starts_with("MEGABLOCK_"));
    let parsed = parse(&text);
    assert_eq!(parse(&format!(" {}\n", text.to_ascii_uppercase())), parsed, "case or space mattered");
    // The default limit comes from the text of `/proc/self/cgroup`.
    let read = |path: std::fmt::Arguments<'_>| path.to_string().starts_with("/sys/fs/cgroup/").then_some(7);
    assert!(!text.starts_with("0::") || cgroup::lowest_limit(&text, read) == 7);
    if let Some(size) = parsed.0 {
        assert_eq!(parse_size(&size.to_string()), Some(size));
    }
    if let Ok(plain) = text.parse::<usize>() {
        assert_eq!(parsed.0, Some(plain));
        assert_eq!(parse_size(&format!("{text} KiB")), plain.checked_mul(1024));
    }
}

pub fn drive_smaps(bytes: &[u8]) {
    let parse_in_pieces = |len: usize| {
        let mut mappings = Vec::new();
        let mut parser = smaps::Parser::new(|mapping| mappings.push(mapping));
        bytes.chunks(len).for_each(|piece| parser.feed(piece));
        parser.finish();
        mappings
    };
    let mappings = parse_in_pieces(4096);
    assert!(mappings.iter().all(|mapping| mapping.extent.addr < mapping.extent.end()));
    assert_eq!(parse_in_pieces(1 + bytes.len() % 13), mappings);
}

pub fn drive_thp_mode(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    if let Some(mode) = thp::parse_mode(&text) {
        assert!(text.contains(&format!("[{mode:?}]").to_lowercase()));
    }
}

#[cfg(all(feature = "storage", not(loom)))]
pub fn drive_block_stack(bytes: &[u8]) {
    let mounts = crate::storage::mounts::parse(bytes);
    assert!(mounts.len() <= bytes.split(|&byte| byte == b'\n').count());
    assert!(mounts.iter().all(|mount| mount.point.as_os_str().len() < bytes.len()));
    let targets = crate::storage::mapper::parse(bytes).unwrap_or_default();
    assert!(targets.iter().all(|target| !target.contains(['\0', ' ']) && target.len() < bytes.len()));
}
