"""A compile worker: `python -m kopt_daemon.executors.worker`."""

from kopt_daemon.runner.child import serve

if __name__ == "__main__":
    serve(lambda function, *arguments: function(*arguments))
