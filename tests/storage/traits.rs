//! Files as the standard library's traits see them.

use std::fs::File;
use std::io::{self, BufRead, Read, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use megablock::storage::{Cursor, DirectFile, ErrorKind};

use crate::support::child::forked;
use crate::support::files::{folder, pool, random_bytes};
use crate::support::{KIB, MIB};

#[test]
fn a_cursor_agrees_with_one_in_memory() {
    let (folder, pool) = (folder(), pool(2 * MIB));
    for (seed, window) in [(1, 1), (2, 20_000), (3, 100 * KIB)] {
        let (path, mut random) = (folder.path().join("file"), fastrand::Rng::with_seed(seed));
        let mut model = io::Cursor::new(random_bytes(seed, 400_000));
        std::fs::write(&path, model.get_ref()).unwrap();
        let file = DirectFile::options().write(true).open(&path).unwrap();
        let mut cursor = Cursor::with_window(&file, &pool, window).unwrap();
        for step in 0..500 {
            let longest = random.choice([20, 5000, 150_000]).unwrap();
            let (len, distance) =
                (random.usize(1..longest), random.i64(-(longest as i64)..longest as i64 / 4));
            match random.u8(..8) {
                0..4 => {
                    let [mut ours, mut expected] = [Vec::new(), Vec::new()];
                    (&mut cursor).take(len as u64).read_to_end(&mut ours).unwrap();
                    (&mut model).take(len as u64).read_to_end(&mut expected).unwrap();
                    assert!(ours == expected, "seed {seed}, step {step}");
                }
                4..6 => {
                    let bytes = random_bytes(step, len.min(30_000));
                    cursor.write_all(&bytes).and(model.write_all(&bytes)).unwrap();
                }
                _ => {
                    let to = [
                        SeekFrom::Start(random.u64(..450_000)),
                        SeekFrom::Current(distance),
                        SeekFrom::End(distance),
                    ][random.usize(..3)];
                    assert_eq!(
                        cursor.seek(to).map_err(|error| error.kind()),
                        model.seek(to).map_err(|error| error.kind())
                    );
                }
            }
        }
        drop(cursor);
        assert!(std::fs::read(&path).unwrap() == *model.get_ref() && pool.stats().in_use == 0);
    }
}

#[test]
fn a_cursor_reads_ahead_only_while_reads_follow_each_other() {
    let (folder, pool) = (folder(), pool(2 * MIB));
    let file = DirectFile::create(folder.path().join("file")).unwrap();
    let mut cursor = file.cursor(&pool).unwrap();
    (0..4 * KIB).for_each(|_| cursor.write_all(&[1; KIB]).unwrap());
    cursor.flush().unwrap();
    assert_eq!(cursor.transfer().buffered, if file.alignment().is_some() { 0 } else { 4 * MIB });

    let mut cursor = file.cursor(&pool).unwrap();
    let mut next_window = || {
        let len = cursor.fill_buf().unwrap().len();
        cursor.consume(len);
        len
    };
    let windows = Vec::from_iter((0..7).map(|_| next_window()));
    assert!(windows.is_sorted() && windows[0] <= 64 * KIB && windows[6] == 512 * KIB, "{windows:?}");
    // Cutting a file waits for the direct reads that have started, so only a read-ahead can have the next window.
    crate::support::eventually("the read-ahead has been seen", || {
        cursor.seek(SeekFrom::Start(0)).unwrap();
        file.write_all_at(&[1; MIB], 0).unwrap();
        (0..2).for_each(|_| cursor.fill_buf().map(<[u8]>::len).map(|len| cursor.consume(len)).unwrap());
        std::thread::sleep(std::time::Duration::from_millis(20));
        file.set_size(0).unwrap();
        !cursor.fill_buf().unwrap().is_empty()
    });
    file.set_size(4 * MIB as u64).unwrap();
    cursor.seek(SeekFrom::Start(3 * MIB as u64)).unwrap();
    assert_eq!(cursor.fill_buf().unwrap().len(), windows[0]);
}

#[test]
fn a_cursor_keeps_what_it_could_not_write_and_a_child_does_not_write_it() {
    let (folder, pool) = (folder(), pool(2 * MIB));
    let path = folder.path().join("file");
    let mut cursor = DirectFile::create(&path).unwrap().cursor(&pool).unwrap();
    cursor.write_all(b"the parent's").unwrap();
    let mut cursor = Some(cursor);
    assert!(forked(|| drop(cursor.take())).success() && std::fs::read(&path).unwrap().is_empty());
    drop(cursor);
    assert_eq!(std::fs::read(&path).unwrap(), b"the parent's");

    let mut read_only = DirectFile::open(&path).unwrap().cursor(&pool).unwrap();
    read_only.write_all(b"x").unwrap();
    (0..2).for_each(|_| assert_eq!(read_only.flush().unwrap_err().kind(), io::ErrorKind::InvalidInput));
    assert_eq!(Cursor::with_window(read_only.file(), &pool, 0).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_file_is_taken_over_with_its_mode_its_lock_and_its_position() {
    let folder = folder();
    let path = folder.path().join("file");
    let has_direct = DirectFile::create(&path).unwrap().alignment().is_some();
    for flags in [0, libc::O_DSYNC, if has_direct { libc::O_DIRECT } else { libc::O_SYNC }] {
        for (reads, writes) in [(true, true), (true, false), (false, true)] {
            std::fs::write(&path, [1; 10_000]).unwrap();
            let given = File::options().read(reads).write(writes).custom_flags(flags).open(&path).unwrap();
            let mut twin = given.try_clone().unwrap();
            let file = DirectFile::try_from(given).unwrap();
            assert_eq!((file.path(), file.size().unwrap()), (&*path.canonicalize().unwrap(), 10_000));
            assert_eq!(
                (file.alignment().is_some(), file.as_raw_fd()),
                (has_direct, file.as_fd().as_raw_fd())
            );
            let mut bytes = [0; 9000];
            assert_eq!(file.write_all_at(&[2; 9000], 7).and_then(|()| Ok(file.sync_data()?)).is_ok(), writes);
            assert_eq!(file.read_exact_at(&mut bytes, 7).is_ok(), reads);
            assert!(!reads || bytes == [1 + u8::from(writes); 9000]);
            assert_eq!(twin.stream_position().unwrap(), 0);

            twin.lock().unwrap();
            drop(twin);
            assert!(File::open(&path).unwrap().try_lock().is_err());
            drop(file);
            // A child that another test has just forked may still have the descriptor.
            File::open(&path).unwrap().lock().unwrap();
        }
    }
    let end = DirectFile::open(&path).unwrap().read_exact_at(&mut [0; 2], 9999).unwrap_err();
    assert_eq!(end.kind(), io::ErrorKind::UnexpectedEof);
    for (file, words) in
        [(File::options().append(true).open(&path), "O_APPEND"), (File::open(folder.path()), "neither")]
    {
        let error = DirectFile::try_from(file.unwrap()).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(words), "{error}");
    }
}

#[cfg(feature = "bytes")]
#[test]
fn a_request_writes_bytes_and_gives_them_back() {
    use bytes::Bytes;
    use megablock::storage::{Queue, Request};

    use crate::support::files::run;

    let (folder, pool) = (folder(), pool(2 * MIB));
    let (file, mut queue) =
        (DirectFile::create(folder.path().join("file")).unwrap(), Queue::new(&pool).unwrap());
    let pooled = Bytes::from(pool.get_zeroed(64 * KIB).unwrap());
    let done = run(&mut queue, Request::write(&file, pooled.clone(), 0));
    assert_eq!((done.result.unwrap().bounced, done.buffers.into_bytes()[0].as_ptr()), (0, pooled.as_ptr()));
    let parts = vec![Bytes::from_static(b"head"), Bytes::new(), Bytes::from(random_bytes(4, 99_999))];
    let done = run(&mut queue, Request::write(&file, parts.clone(), 0));
    assert!(done.result.unwrap().bytes == 100_003 && done.buffers.into_bytes() == parts);
    assert!(std::fs::read(file.path()).unwrap() == parts.concat());
}
