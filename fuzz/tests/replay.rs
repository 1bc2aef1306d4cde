//! The fuzz targets, on their seeds and on every input that has ever made one fail.

use std::fs;

use plait_fuzz::{Group, LINK, MESSAGES, STORED, TEXT};

const GROUPS: [Group; 4] = [LINK, MESSAGES, STORED, TEXT];

#[test]
fn every_seed_passes_whole_and_cut_short() {
    for group in GROUPS {
        let seeds = Vec::from_iter(group.seeds());
        for (index, parser) in group.parsers.iter().enumerate() {
            assert!(seeds.iter().any(|seed| group.choose(seed) == index), "{}", parser.name);
        }
        for seed in &seeds {
            group.check(seed);
            group.check(&seed[..seed.len() / 2]);
        }
    }
}

#[test]
fn what_fuzzing_has_found_stays_fixed() {
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/found")).unwrap() {
        let entry = entry.unwrap();
        let name = entry.file_name().into_string().unwrap();
        println!("{name}");
        let input = fs::read(entry.path()).unwrap();
        let group = GROUPS.into_iter().find(|group| name.starts_with(group.name));
        group.expect("named after its target").check(&input);
    }
}
