import io.netty.bootstrap.ServerBootstrap;
import io.netty.buffer.ByteBufUtil;
import io.netty.channel.Channel;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelInitializer;
import io.netty.channel.SimpleChannelInboundHandler;
import io.netty.channel.nio.NioEventLoopGroup;
import io.netty.channel.socket.nio.NioServerSocketChannel;
import io.netty.handler.codec.http.*;
import java.net.InetSocketAddress;
import java.util.stream.Collectors;
import java.util.stream.IntStream;

/** A Netty service on loopback, which prints its port. A request for /fail throws and catches. */
public class Service extends SimpleChannelInboundHandler<FullHttpRequest> {
    public static void main(String[] args) throws Exception {
        Channel server = new ServerBootstrap().group(new NioEventLoopGroup(1)).channel(NioServerSocketChannel.class)
            .childHandler(new ChannelInitializer<Channel>() {
                @Override protected void initChannel(Channel channel) {
                    channel.pipeline().addLast(new HttpServerCodec(), new HttpObjectAggregator(1 << 16), new Service());
                }
            }).bind("127.0.0.1", 0).sync().channel();
        System.out.println("ready " + ((InetSocketAddress) server.localAddress()).getPort());
    }

    @Override protected void channelRead0(ChannelHandlerContext context, FullHttpRequest request) {
        String body;
        try {
            int count = Integer.parseInt(request.uri().equals("/fail") ? "none" : "60");
            body = IntStream.range(0, count).mapToObj(item -> "{\"item\":" + item + "}").collect(Collectors.joining(",", "[", "]"));
        } catch (NumberFormatException error) {
            body = error.toString();
        }
        FullHttpResponse response = new DefaultFullHttpResponse(HttpVersion.HTTP_1_1, HttpResponseStatus.OK, ByteBufUtil.writeUtf8(context.alloc(), body));
        HttpUtil.setContentLength(response, response.content().readableBytes());
        context.writeAndFlush(response);
    }

    @Override public void exceptionCaught(ChannelHandlerContext context, Throwable cause) { context.close(); }
}
