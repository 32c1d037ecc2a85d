//! Partition tables that are odd, damaged or hostile. Those that sfdisk makes are tested in a guest.

use vblk_nvmed_core::partition::{Flaw, scan};

const BLOCKS: usize = 200;

/// Each partition as its number, start, length and whether it is served.
fn partitions(disk: &[u8]) -> Result<Vec<(u32, u64, u64, bool)>, Flaw> {
    let found = scan(BLOCKS as u64, 9, |block, into| {
        into.copy_from_slice(&disk[usize::try_from(block).unwrap() * 512..][..512]);
        true
    });
    Ok(found?.iter().map(|it| (it.number, it.start, it.blocks, it.sound)).collect())
}

fn put(disk: &mut [u8], at: usize, bytes: &[u8]) {
    disk[at..][..bytes.len()].copy_from_slice(bytes);
}

/// Each boot record is its block, and its entries as type, start and length.
type Record<'a> = (usize, &'a [(u8, u32, u32)]);

fn mbr(records: &[Record]) -> Vec<u8> {
    let mut disk = vec![0; BLOCKS * 512];
    for (block, entries) in records {
        put(&mut disk, block * 512 + 510, &[0x55, 0xaa]);
        for (index, (kind, start, len)) in entries.iter().enumerate() {
            let entry = [[0; 4], [*kind, 0, 0, 0], start.to_le_bytes(), len.to_le_bytes()];
            put(&mut disk, block * 512 + 446 + index * 16, entry.as_flattened());
        }
    }
    disk
}

/// `spoil` changes each header before it is sealed.
fn gpt(ranges: &[[u64; 2]], mut spoil: impl FnMut(&mut [u8])) -> Vec<u8> {
    let mut disk = mbr(&[(0, &[(0xee, 1, u32::MAX)])]);
    let mut entries = [0; 1024];
    for (entry, range) in entries.chunks_mut(128).zip(ranges) {
        entry[0] = (range[1] != 0).into();
        put(entry, 32, range.map(u64::to_le_bytes).as_flattened());
    }
    for (block, table) in [(1, 2), (BLOCKS - 1, BLOCKS - 3)] {
        let mut header = [0; 92];
        put(&mut header, 0, b"EFI PART\0\0\x01\0\x5c");
        put(
            &mut header,
            24,
            [block, 0, 4, BLOCKS - 4, 0, 0, table].map(usize::to_le_bytes).as_flattened(),
        );
        put(
            &mut header,
            80,
            [8, 128, crc32fast::hash(&entries)].map(u32::to_le_bytes).as_flattened(),
        );
        spoil(&mut header);
        let checksum = crc32fast::hash(&header);
        put(&mut header, 16, &checksum.to_le_bytes());
        put(&mut disk, block * 512, &header);
        put(&mut disk, table * 512, &entries);
    }
    disk
}

#[test]
fn gpt_keeps_its_numbers_and_survives_the_loss_of_either_copy() {
    let disk = gpt(&[[10, 19], [0, 0], [20, 196]], |_| ());
    let damaged = |places: &[usize]| {
        let mut disk = disk.clone();
        places.iter().for_each(|at| disk[*at] ^= 1);
        partitions(&disk)
    };
    for places in [&[][..], &[512 + 40], &[1024 + 33], &[199 * 512]] {
        assert_eq!(damaged(places), Ok(vec![(1, 10, 10, true), (3, 20, 177, true)]));
    }
    assert_eq!(damaged(&[1024 + 33, 199 * 512 + 40]), Err(Flaw::Damaged));
}

#[test]
fn partition_that_could_reach_another_or_the_table_is_not_served() {
    let served = |disk: Vec<u8>| -> Vec<u32> {
        partitions(&disk).unwrap().iter().filter(|it| it.3).map(|it| it.0).collect()
    };
    let ranges = [[10, 20], [20, 29], [30, 39], [3, 5], [190, 197], [50, 40], [u64::MAX, u64::MAX]];
    assert_eq!(served(gpt(&ranges, |_| ())), [3]);
    assert_eq!(served(mbr(&[(0, &[(1, 0, 9), (1, 10, 10), (1, 190, 11)])])), [2]);
    // The first logical one covers the record of the second.
    let chain = [(0, &[(5, 20, 99)][..]), (20, &[(1, 1, 10), (5, 10, 9)]), (30, &[(1, 1, 5)])];
    assert_eq!(served(mbr(&chain)), [6]);
}

#[test]
fn chain_of_logical_partitions_that_loops_ends() {
    let chain = [
        (0, &[(1, 1, 9), (15, 20, 99)][..]),
        (20, &[(1, 1, 5), (5, 10, 9)]),
        (30, &[(1, 2, 5), (5, 0, 9)]),
    ];
    assert_eq!(
        partitions(&mbr(&chain)),
        Ok(vec![(1, 1, 9, true), (5, 21, 5, true), (6, 32, 5, true)])
    );
    assert_eq!(partitions(&mbr(&[])), Ok(vec![]));
}

#[test]
fn no_table_yields_a_partition_outside_the_namespace() {
    let (mut rng, mut found) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..3000 {
        let mut number = || rng.u64(..) >> rng.choice([0, 32, 56, 57]).unwrap();
        let ranges = [(); 3].map(|()| [number(), number()]);
        let mut record = || {
            [(); 2].map(|()| {
                (
                    rng.choice([1, 5]).unwrap(),
                    rng.u32(..) >> rng.choice([0, 25, 30]).unwrap(),
                    rng.u32(..99),
                )
            })
        };
        let disks = [
            mbr(&[(0, &record()), (1, &record()), (2, &record())]),
            gpt(&ranges, |header| header[rng.usize(8..92)] = rng.u8(..) >> rng.u8(..8)),
        ];
        for (_, start, len, _) in
            disks.iter().flat_map(|it| partitions(it)).flatten().filter(|it| it.3)
        {
            assert!(start > 0 && len > 0 && start + len <= BLOCKS as u64);
            found += 1;
        }
    }
    assert!(found > 500, "{found}");
}

#[test]
fn gpt_past_1024_entries_or_1_mib_is_refused_unread() {
    for (count, each, is_read) in
        [(1024, 1024, true), (1025, 128, false), (1024, 1025, false), (1, u32::MAX, false)]
    {
        let disk =
            gpt(&[], |header| put(header, 80, [count, each].map(u32::to_le_bytes).as_flattened()));
        let mut read = false;
        let found = scan(BLOCKS as u64, 9, |block, into| {
            read |= block == 2;
            into.copy_from_slice(&disk[usize::try_from(block).unwrap() * 512..][..512]);
            true
        });
        assert_eq!((found, read), (Err(Flaw::Damaged), is_read));
    }
}

#[test]
fn chain_of_logical_partitions_ends_after_252_records() {
    let found = scan(1 << 20, 9, |block, into| {
        let next = u32::try_from(block).unwrap() + 1;
        let entries =
            if block == 0 { [(5, 1, 9999), (0, 0, 0)] } else { [(1, 1, 1), (5, next, 2)] };
        into.copy_from_slice(&mbr(&[(0, &entries)])[..512]);
        true
    });
    assert_eq!(
        found.unwrap().iter().map(|it| it.number).collect::<Vec<_>>(),
        Vec::from_iter(5..=256)
    );
}
