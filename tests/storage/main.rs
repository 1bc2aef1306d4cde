//! Full and failing disks, power loss, bad peers and stored formats, with real processes.
