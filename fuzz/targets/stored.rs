#![no_main]

plait_fuzz::target!(STORED);
