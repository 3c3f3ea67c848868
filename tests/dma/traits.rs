//! Buffers as the traits of the standard library and of `bytes` see them.

use std::collections::HashSet;

use super::unlocked;
use crate::support::MIB;

#[test]
#[allow(clippy::mutable_key_type, reason = "a buffer's hash covers only its bytes")]
fn buffers_compare_and_hash_as_their_bytes() {
    let pool = unlocked(2 * MIB).build().unwrap();
    let holding = |bytes: &[u8]| {
        let mut buf = pool.get(bytes.len()).unwrap();
        buf.copy_from_slice(bytes);
        buf
    };
    let (key, frozen) = (holding(b"key"), holding(b"a key").freeze().slice(2..).unwrap());
    assert_eq!(frozen, key);
    assert!(key == frozen && key == b"key" && b"key"[..] == key && key != holding(b"keY"));
    assert_eq!(b"key".to_vec(), frozen);
    // These went to the slice's methods before buffers had their own.
    assert!(key.eq(&b"key"[..]) && key.eq(b"key") && key.cmp(&b"kez"[..]).is_lt());
    assert!(HashSet::from([key]).contains(&b"key"[..]) && HashSet::from([frozen]).contains(&b"key"[..]));
}

#[cfg(feature = "bytes")]
#[test]
fn a_buffer_is_filled_and_parsed_through_the_bytes_traits() {
    use bytes::{Buf, BufMut};

    let pool = unlocked(2 * MIB).build().unwrap();
    let mut buf = pool.get(100).unwrap();
    buf.clear();
    buf.put_u32(7);
    buf.put_slice(b"payload");
    assert_eq!((buf.len(), buf.remaining_mut()), (11, 4096 - 11));
    buf.put_bytes(0, 4096 - 11);
    assert!(std::io::Write::write_all(&mut (&mut buf).writer(), b"x").is_err());

    let whole = buf.freeze();
    let mut parser = whole.clone();
    let (number, payload) = (parser.get_u32(), parser.copy_to_bytes(7));
    assert_eq!((number, &payload[..], payload.as_ptr()), (7, &b"payload"[..], whole[4..].as_ptr()));
    assert_eq!((parser.remaining(), whole.remaining()), (4096 - 11, 4096));
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| parser.advance(4096))).is_err());
}

#[test]
fn a_batch_is_taken_apart_by_iterating() {
    let pool = unlocked(2 * MIB).build().unwrap();
    let mut rest = pool.get_bulk(100, 8).unwrap().into_iter();
    let taken = Vec::from_iter(rest.by_ref().take(3));
    assert_eq!((taken[2].len(), rest.len()), (100, 5));
    drop(rest);
    assert_eq!(pool.stats().in_use, 3 * 4096);
}
