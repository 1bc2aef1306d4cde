//! Which rank of how many this process is, from what `mpirun` or `srun` put in its environment.

use anyhow::{Result, ensure};

/// Far more than any machine has, and few enough that counts of clients cannot overflow.
const MAX_RANKS: u64 = 1 << 24;

/// The variables for the rank, the number of ranks and the job. The first launcher found counts:
/// an `mpirun` inside a Slurm job leaves Slurm's variables about, with other values.
const LAUNCHERS: [(&str, &str, &[&str]); 3] = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", &["PMIX_NAMESPACE"]),
    ("PMI_RANK", "PMI_SIZE", &["PMI_JOBID", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"]),
    // Not SLURM_NTASKS, which a batch script has too, although it runs only once.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", &["SLURM_JOB_ID", "SLURM_STEP_ID"]),
];

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Launch {
    pub(super) rank: u64,
    pub(super) ranks: u64,
    /// The same on all ranks, and fit for a file name.
    pub(super) job: String,
}

impl Launch {
    pub(super) fn find(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        for (rank_name, ranks_name, job_names) in LAUNCHERS {
            let (Some(rank), Some(ranks)) = (variable(rank_name), variable(ranks_name)) else {
                continue;
            };
            let (rank, ranks) = (rank.parse().unwrap_or(u64::MAX), ranks.parse().unwrap_or(0));
            ensure!(rank < ranks && ranks <= MAX_RANKS, "${rank_name} is no rank of ${ranks_name}");
            let ids: Vec<_> = job_names.iter().filter_map(|name| variable(name)).collect();
            let plain = |c: char| if c.is_ascii_alphanumeric() { c } else { '-' };
            let job = ids.join("-").chars().map(plain).take(200).collect();
            return Ok(Self { rank, ranks, job });
        }
        Ok(Self { rank: 0, ranks: 1, job: String::new() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(environment: &str) -> Result<(u64, u64, String)> {
        let value = |name: &str| {
            let mut pairs = environment.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
        };
        Launch::find(value).map(|Launch { rank, ranks, job }| (rank, ranks, job))
    }

    #[test]
    fn the_innermost_launcher_counts() {
        let batch = "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=7";
        let step = format!("{batch} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_ID=1");
        let mpi =
            format!("{step} OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=a/b");
        assert_eq!(find(batch).unwrap(), (0, 1, String::new()));
        assert_eq!(find(&step).unwrap(), (0, 2, "7-1".into()));
        assert_eq!(find(&mpi).unwrap(), (3, 4, "a-b".into()));
        assert!(find("PMI_RANK=2 PMI_SIZE=2").is_err());
    }
}
