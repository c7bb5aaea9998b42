"""One object for each kind of parallelism. The strategies of the Trainer and of Fabric forward to it."""
