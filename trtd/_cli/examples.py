"""The examples at the end of each command's help."""

import textwrap

EXAMPLES = {
    "trtd": """
        # What the unit trtd@mixtral runs. trtctl does all else
        trtd run mixtral
    """,
    "trtd identify": """
        # Two hosts have the same code if this prints the same on both
        trtd identify
    """,
    "trtd job": """
        # The last line of the batch script, in short
        srun --ntasks-per-node=1 --no-kill trtd job ./mixtral.toml
    """,
    "trtd run": """
        # The deployment of /etc/trtd/mixtral.toml
        trtd run mixtral
        # By hand, on a machine whose name is not the one in the spec
        trtd run ./mixtral.toml --host gpu02
    """,
    "trtctl": """
        # See it serve and recover, with no GPU
        trtctl demo --tour
        # From a model to a deployment
        sudo trtctl install
        sudo trtctl init /models/mixtral mixtral --hosts 'gpu[01-05]'
        sudo trtctl keygen
        sudo systemctl start --no-block trtd@mixtral
        trtctl wait mixtral
        # A command's options and examples
        trtctl status --help
    """,
    "trtctl accept": """
        # Check, serve and report, disturbing nothing
        sudo trtctl accept mixtral
        # Also kill rank 1, and time the recovery
        sudo trtctl accept mixtral --kill-rank 1 --report /tmp/mixtral.json
    """,
    "trtctl bundle": """
        # Collect what all hosts know, for whoever looks into an outage
        sudo trtctl bundle mixtral --output mixtral.tar.gz
    """,
    "trtctl check": """
        # As the user that will serve, before the first start
        sudo -u trtd trtctl check mixtral
        # Only the files, on any machine
        trtctl check ./mixtral.toml --offline
        # Try MPI between the hosts too
        sudo trtctl check mixtral --collective
    """,
    "trtctl completion": """
        # In ~/.bashrc, or in ~/.zshrc after compinit
        eval "$(trtctl completion bash)"
        eval "$(trtctl completion zsh)"
        # Once, for fish
        trtctl completion fish > ~/.config/fish/conf.d/trtd.fish
    """,
    "trtctl demo": """
        # An answer, a killed rank and the recovery
        trtctl demo --tour
        # A cluster to try things on, with no download
        trtctl demo --tiny --spares 1 --dir /tmp/demo
        trtctl status /tmp/demo/demo.toml
    """,
    "trtctl demo-model": """
        # A smoke test of three hosts. On each:
        echo 'hosts = "gpu[01-03]"' > /etc/trtd/smoke.toml
        trtctl demo-model /srv/trtd-smoke --tiny --ranks 3 >> /etc/trtd/smoke.toml
    """,
    "trtctl drain": """
        # Before maintenance. It returns once the host has no ranks
        trtctl drain gpu02
        # Though serving stops until it is resumed
        trtctl drain gpu02 mixtral --force
    """,
    "trtctl explain": """
        trtctl explain slurm-4410.out
        journalctl -u triton | trtctl explain
        # Why generation 7 of a deployment failed
        trtctl explain --incident 7 mixtral
    """,
    "trtctl files": """
        trtctl files
        # A batch script to adapt to your site
        trtctl files serve.sbatch > serve.sbatch
        # The unit, for hosts that have trtd elsewhere
        trtctl files trtd@.service --bin-dir /opt/trtd/bin
    """,
    "trtctl gateway": """
        # On any host of the deployment, for clients on other machines too
        trtctl gateway mixtral --tokenizer /models/mixtral-hf --listen 0.0.0.0:9000
        # Beside HAProxy
        trtctl gateway --triton 127.0.0.1:8001 --tokenizer /models/mixtral-hf
    """,
    "trtctl incidents": """
        trtctl incidents
        # That of generation 7
        trtctl incidents 7
    """,
    "trtctl incidents list": """
        # With a SPEC, it needs no daemon
        trtctl incidents list mixtral
    """,
    "trtctl incidents show": """
        trtctl incidents show
        trtctl incidents show 7 mixtral --json
    """,
    "trtctl init": """
        # Writes ./mixtral.toml, for this host alone
        trtctl init /models/mixtral
        # Writes /etc/trtd/mixtral.toml
        sudo trtctl init /models/mixtral mixtral --hosts 'gpu[01-05]'
        # A model with neither engines nor a model.yaml
        trtctl init /models/custom --world-size 4
        # A Hugging Face folder, or a name on the hub
        trtctl init /models/llama-70b --server vllm --tensor-parallel 8
    """,
    "trtctl install": """
        sudo /opt/trtd/bin/trtctl install
        # While an image is built, where no systemd runs
        trtctl install --root /
    """,
    "trtctl keygen": """
        sudo trtctl keygen
        # For a spec in the current folder
        trtctl keygen ./cluster.key
    """,
    "trtctl logs": """
        # Rank 0, also across restarts
        trtctl logs --follow
        # The last lines of rank 3 in generation 7
        trtctl logs mixtral --rank 3 --generation 7 --lines 50
    """,
    "trtctl plan": """
        trtctl plan mixtral
        # Far from the cluster
        trtctl plan ./mixtral.toml --assume-gpus 8
        trtctl plan mixtral --hostfile --mpirun
    """,
    "trtctl proxy-config": """
        # On a machine that is no member, as any user
        trtctl proxy-config ./mixtral.toml --http :8000 --grpc :8001 > haproxy.cfg
        haproxy -db -f haproxy.cfg
        # For jobs anywhere in a Slurm partition, with requests held through a restart
        trtctl proxy-config ./mixtral.toml --http :8000 --hosts 'gpu[01-64]' --hold 600
    """,
    "trtctl quarantine": """
        trtctl quarantine list
        trtctl quarantine clear --host gpu02 --gpu 3
    """,
    "trtctl quarantine clear": """
        # After a repair
        trtctl quarantine clear --host gpu02 --gpu 3
        trtctl quarantine clear mixtral --all
    """,
    "trtctl quarantine list": """
        trtctl quarantine list mixtral
    """,
    "trtctl reload": """
        # On any one host, once the spec, key or model has changed on all
        trtctl reload mixtral
        # First see whether it would be refused, or would load the model anew
        trtctl reload mixtral --dry-run
    """,
    "trtctl restart": """
        trtctl restart mixtral --timeout 900
    """,
    "trtctl restart-daemon": """
        # On any one host, once the new trtd is installed on all
        sudo trtctl restart-daemon mixtral
        trtctl restart-daemon --job 4410
    """,
    "trtctl rollback": """
        # The new revision serves, but its answers are worse
        trtctl rollback mixtral
    """,
    "trtctl resume": """
        # After maintenance
        trtctl resume gpu02
    """,
    "trtctl retry": """
        # Once the cause of the failures is fixed
        trtctl retry mixtral
    """,
    "trtctl status": """
        trtctl status
        trtctl status mixtral --watch
        # Where to send requests
        trtctl status mixtral --json | jq -r .endpoints.http
        # A Slurm job, from the login node
        trtctl status --job 4410
    """,
    "trtctl stop": """
        # Let requests finish, and end the deployment on all its hosts
        sudo trtctl stop mixtral
        # The same for a Slurm job
        trtctl stop --job 4410
    """,
    "trtctl wait": """
        trtctl wait mixtral --timeout 1800
        # For the recovery from a fault in generation 7
        trtctl wait mixtral --after 7
        # In a script that rolls back when the model does not come up
        trtctl wait mixtral --fail-fast --json
    """,
}


def epilog(command: str) -> str | None:
    lines = textwrap.dedent(EXAMPLES.get(command, "")).strip()
    # After \b, click wraps no line of the paragraph.
    return f"\b\nExamples:\n{textwrap.indent(lines, '  ')}" if lines else None
