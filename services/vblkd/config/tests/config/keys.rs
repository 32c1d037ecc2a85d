//! Each kind's keys: values, defaults and refusals.

use serde_json::Value;

use crate::*;

const CRYPT: &str = "[crypt.x]\non = 'a'\nkey_file = 'k'\n";
const DISK: &str = "[disk.x]\non = 'a'\n";

#[test]
fn misspelt_key_or_kind_gets_a_suggestion() {
    refused(
        "[file.x]\npaht = 'x'",
        2,
        &["unknown key \"paht\" in [file.x]", "did you mean `path`?"],
    );
    refused(&format!("{DISK}read-only = true"), 3, &["did you mean `read_only`?"]);
    refused(&format!("{DISK}colour = 1"), 3, &["keys of a disk are: on, vhost_user"]);
    refused("[Disks.x]", 1, &["unknown kind", "did you mean `disk`?"]);
    refused(&format!("workers = 0\n{DISK}"), 1, &["workers", "16"]);
    refused("rundir = 'r'", 1, &["did you mean `run_dir`?"]);
    refused(&format!("{DISK}run_dir = 'r'"), 3, &["above the first table"]);
}

#[test]
fn table_without_a_name_is_refused() {
    for text in ["[disk]\non = 'a'", "[[disk]]\non = 'a'", "[[disk.x]]\non = 'a'", "[disk]"] {
        refused(text, 1, &["[disk.NAME]"]);
    }
}

#[test]
fn missing_key_is_named() {
    refused("\n[file.x]", 2, &["[file.x] has no `path`", "path = \"x.img\""]);
    refused("[crypt.x]\non = 'a'\nformat = 'plain'", 1, &["no `key_file`"]);
    refused("[disk.x]", 1, &["no `on`"]);
}

#[test]
fn value_of_the_wrong_type_is_refused() {
    refused(&format!("{DISK}read_only = 'true'"), 3, &["true or false"]);
    refused("[disk.x]\non = 1", 2, &["a string"]);
    refused("[snap.x]\non = 'a'\nvolumes = ['web']", 3, &["a table of names and sizes"]);
}

#[test]
fn limits_and_weights_are_numbers_in_range() {
    let Kind::Disk(disk) = kind(&format!("{DISK}iops = 500\nbandwidth = '10M/s'\nweight = 300"))
    else {
        panic!()
    };
    assert_eq!((disk.iops, disk.bandwidth, disk.weight), (Some(500), Some(10 << 20), Some(300)));
    refused(&format!("{DISK}iops = 0"), 3, &["a number from 1 to"]);
    refused(&format!("{DISK}weight = 10001"), 3, &["a number from 1 to 10000"]);
}

#[test]
fn only_some_kinds_sit_on_several_nodes() {
    accepted("disk.x = { on = ['a', 'b'], classifier = 'x.o' }");
    refused("disk.x.on = ['a', 'b']", 1, &["a disk with a classifier"]);
    refused("stripe.x.on = ['a']", 1, &["2 to 16 members"]);
    refused("function.x = { on = ['a', 'a'], exec = 'x' }", 1, &["listed twice"]);
}

#[test]
fn files_are_raw() {
    let Kind::File(file) = kind("[file.x]\npath = 'x'\nformat = 'raw'\ndirect = true") else {
        panic!()
    };
    assert!(file.declared_raw && file.direct && file.size.is_none());
    refused("[file.x]\npath = 'x'\nformat = 'qcow2'", 3, &["qemu-img convert"]);
}

/// What the service of the node named `x` is started with.
fn settings(text: &str) -> Value {
    kind(text).layer().unwrap().settings.clone()
}

#[test]
fn resync_rate_is_a_positive_size_a_second() {
    let text = |rate| format!("[mirror.x]\non = ['a', 'b']\nresync_rate = {rate}");
    for rate in ["'100M'", "'100 MB/s'", "104_857_600"] {
        assert_eq!(settings(&text(rate))["resync_rate"], 100 << 20);
    }
    refused(&text("0"), 3, &["above zero"]);
}

#[test]
fn pool_takes_a_cluster_size_and_a_policy() {
    let text = "[snap.x]\non = 'a'\ncluster_size = '16M'\nwhen_full = 'fail'\nvolumes.v = '1G'";
    assert_eq!(kind(text).volumes(), Some(&[("v".into(), 1 << 30)].into()));
    assert_eq!(settings(text)["cluster_size"], 16 << 20);
    assert_eq!(settings(text)["fail_when_full"], true);
    for size in ["2K", "48K", "32M", "4G", "4096.5"] {
        refused(&text.replace("16M", size), 3, &["power of two from 4 KiB to 16 MiB"]);
    }
    refused(&text.replace("fail", "stop"), 4, &["wait, fail"]);
}

#[test]
fn plain_crypt_takes_a_sector_size_and_no_pbkdf() {
    let crypt = settings(&format!("{CRYPT}format = 'plain'\nsector_size = '4K'"));
    assert_eq!(crypt["plain"], true);
    assert_eq!(crypt["sector_size"], 4096);
    assert_eq!(crypt["allow_discards"], false);
    refused(&format!("{CRYPT}pbkdf = 'pbkdf2'\nformat = 'plain'"), 4, &["does not apply"]);
}

#[test]
fn luks_settings_are_checked() {
    let crypt = settings(&format!("{CRYPT}pbkdf = 'argon2i'\nallow_discards = true"));
    assert_eq!(crypt["plain"], false);
    assert_eq!(crypt["pbkdf"], "argon2i");
    assert_eq!(crypt["allow_discards"], true);
    for key in ["pbkdf = 'argon2id'", "sector_size = 4096"] {
        refused(&format!("{CRYPT}format = 'luks1'\n{key}"), 5, &["LUKS1 has only"]);
    }
    refused(&format!("{CRYPT}pbkdf = 'pbkdf'"), 4, &["did you mean `pbkdf2`?"]);
    refused(&format!("{CRYPT}sector_size = 8192"), 4, &["512 B to 4 KiB"]);
}

#[test]
fn disk_needs_only_a_child() {
    let config = accepted("disk.a_name_of_over_twenty_bytes.on = 'a'");
    let Kind::Disk(disk) = &config.nodes[1].kind else { panic!() };
    assert_eq!((disk.serial.as_deref(), disk.queues, disk.block_size), (None, 256, None));
    assert!(disk.nbd.is_none() && disk.vhost_user.is_none());
}

#[test]
fn disk_settings_are_bounded() {
    let Kind::Disk(disk) = kind(&format!("{DISK}serial = 'S 1'\nqueues = 1\nblock_size = 4096"))
    else {
        panic!()
    };
    assert_eq!(
        (disk.serial.as_deref(), disk.queues, disk.block_size),
        (Some("S 1"), 1, Some(4096))
    );
    for queues in [0, 257, -1, 65537] {
        refused(&format!("{DISK}queues = {queues}"), 3, &["1 to 256"]);
    }
    for serial in ["123456789012345678901", "é", "\t"] {
        refused(&format!("{DISK}serial = '{serial}'"), 3, &["at most 20 printable ASCII"]);
    }
    refused(&format!("{DISK}block_size = 520"), 3, &["power of two"]);
}
