//! Init starts this last. It asks on the console which phase to run, prints how that went, and cuts
//! the power without stopping anything.

mod bench;
mod disks;
mod kills;
mod lab;
mod load;
mod network;
mod no_rdrand;
mod operating;
mod record;
mod root;
mod sandbox;
mod system;
mod vm;
mod writers;

use std::io::{BufRead, BufReader};
use std::{fs, panic, thread};

fn main() {
    if vblk_os::process::role().is_some() {
        return sandbox::probe();
    }
    let console = fs::File::open("/scheme/debug").unwrap();
    println!("{}", vblk_redox_guest::WHICH_PHASE);
    let run: fn() = match BufReader::new(console).lines().next().unwrap().unwrap().trim() {
        "make" => disks::make,
        "reboot" => disks::after_a_reboot,
        "linux" => disks::after_linux,
        "operate" => operating::run_all,
        "record" => record::run_all,
        "writers" => writers::run_all,
        "no-rdrand" => no_rdrand::run_all,
        "kills" => kills::run,
        "hangs" => kills::hangs,
        "network" => network::run_all,
        "vm" => vm::run,
        "vm-kills" => kills::under_a_guest,
        "root-upgrade" => root::upgrade,
        "root-degraded" => root::degraded,
        "root-resynced" => root::resynced,
        "root-rolled-back" => root::rolled_back,
        "root-chosen" => root::chosen,
        "root-replaced" => root::replaced,
        "bench" => bench::run,
        other => panic!("there is no phase {other}"),
    };
    // Any thread's failure is the end, or the others would wait for it.
    panic::set_hook(Box::new(|panic| {
        println!("\n{panic}");
        finish("failed");
    }));
    run();
    finish("passed");
}

fn finish(result: &str) {
    println!("\nphase {result}");
    // The log is copied to the console by another process.
    thread::sleep(std::time::Duration::from_millis(500));
    fs::write("/scheme/sys/kstop", "shutdown").unwrap();
}
