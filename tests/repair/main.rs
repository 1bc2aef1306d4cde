//! `plait fsck`, `backup` and `restore`, with real processes.
