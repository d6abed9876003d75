"""A program that embeds `sglang.Engine`. It takes a server's arguments, and answers /generate."""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

if __name__ == "__main__":
    import sglang
    from sglang.srt.server_args import prepare_server_args

    arguments = prepare_server_args(sys.argv[1:])
    engine = sglang.Engine(server_args=arguments)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            reply = json.dumps(engine.generate(**request)).encode()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(reply)

    print("ready to roll")
    HTTPServer((arguments.host, arguments.port), Handler).serve_forever()
