"""Every private name of torch that the package uses, and what it knows of FSDP and APEX."""
